"""The real pynvml and ctypes run here, against driver libraries that are built for each test."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu_driver import build_driver
from support.outside import outside_data

from podlease.market import properties as names
from podlease.shared.messages import GPU_COUNT
from podlease.shared.probe import OWN_CARDS, cards, from_smi_xml, probe

SMI = Path(__file__).with_name("two-gpus.xml")
FROM_SMI = {
    names.MODEL: "NVIDIA L40S",
    names.CUDA_VERSION: "12.10",
    names.MEMORY: 45,
    **dict(zip(names.CLOCKS, (2520, 9001, 2500), strict=False)),
    GPU_COUNT: 2,
}


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Installs a stand-in driver, with the macros of gpu_driver.c set as given."""

    def install(*, smi=False, **options):
        build_driver(tmp_path, **options)
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{shutil.which('cat')} '{SMI}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")

    return install


def test_nvml_and_libcuda_give_all_eleven_properties_and_stay_out_of_this_process(driver, tmp_path):
    driver()
    found = probe()
    assert found == {
        names.MODEL: "NVIDIA GeForce RTX 4090",
        names.CUDA_ENABLED: True,
        names.CUDA_CORES: 16384,
        names.CUDA_VERSION: "12.10",
        names.CAPABILITY: "8.9",
        **dict(zip(names.CLOCKS, (3105, 10501, 3100, 2415), strict=True)),
        names.BANDWIDTH: 939,
        names.MEMORY: 24,
        GPU_COUNT: 2,
    }
    assert [type(found[name]) for name in names.GAP_35] == [str, bool, int, str, str, *[int] * 6]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_what_nvml_refuses_is_left_out_of_the_json_that_the_module_prints(driver):
    driver(ON_MIG=3, CU_INIT=100)
    found = json.loads(subprocess.check_output([sys.executable, "-m", "podlease.shared.probe"]))
    assert set(names.GAP_35) - set(found) == {names.CUDA_CORES, names.BANDWIDTH}
    assert found[names.CUDA_ENABLED] is False


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a libcuda of its own")
def test_nvidia_smi_stands_in_for_nvml_and_no_libcuda_means_no_word_on_cuda(driver):
    driver(smi=True, libcuda=False, NVML_INIT=9)
    assert probe() == FROM_SMI


@pytest.mark.parametrize("macros", [{"COUNT": 0}, {"NVML_INIT": 9}])
def test_no_gpu_means_no_gpu_node(driver, macros):
    driver(**macros)
    assert probe() == {}


def test_a_driver_that_kills_its_caller_does_not_kill_the_probe(driver):
    driver(smi=True, NVML_INIT="raise(SIGKILL)", CU_INIT="raise(SIGKILL)")
    assert probe() == FROM_SMI | {names.CUDA_ENABLED: False}


def test_a_driver_that_hangs_does_not_hang_the_probe(driver):
    driver(NVML_INIT="pause()")
    assert probe(step_seconds=0.5) == {}


def test_xml_gives_the_first_gpus_maximum_clocks_and_whole_memory():
    assert from_smi_xml(f"WARNING: infoROM is corrupted\n{SMI.read_text()}$ ") == FROM_SMI
    assert from_smi_xml("<nvidia_smi_log><attached_gpus>0</attached_gpus></nvidia_smi_log>") == {}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<html/>",
        SMI.read_text()[:400],
        '<!DOCTYPE x [<!ENTITY a "b">]><nvidia_smi_log>&a;</nvidia_smi_log>',
    ],
    ids=["empty", "other", "cut short", "entity"],
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match=r"no <nvidia_smi_log>|broken or cut short"):
        from_smi_xml(text)


def test_real_output_of_every_schema_gives_the_expected_values():
    folder = outside_data("nvidia-smi")
    expected = json.loads((folder / "expected.json").read_text())
    assert set(expected) == {path.name for path in folder.glob("*.xml")}
    for name, row in expected.items():
        wanted = {
            names.MODEL: row["model"],
            names.CUDA_VERSION: row["cuda_version"],
            names.MEMORY: row["memory_total_mib"] and round(row["memory_total_mib"] / 1024),
            GPU_COUNT: row["context"]["gpu_elements"],
            **{clock: row[f"clocks_{clock.split('.')[-2]}_mhz"] for clock in names.CLOCKS},
        }
        assert from_smi_xml((folder / name).read_text()) == names.read_properties(wanted), name


def test_a_pod_that_has_some_of_the_cards_describes_only_those(driver, monkeypatch):
    driver(COUNT=4, FIRST_L4=1)
    monkeypatch.setenv(OWN_CARDS, "2,3")
    found = probe()
    assert (found[names.MODEL], found[GPU_COUNT]) == ("NVIDIA L4", 2)


def test_nvidia_smi_shows_a_card_in_use_by_a_computing_process_or_by_its_memory(tmp_path, monkeypatch):
    def gpu(used, kind=None):
        process = f"<process_info><type>{kind}</type></process_info>" if kind else ""
        memory = f"<fb_memory_usage><used>{used} MiB</used></fb_memory_usage>"
        return f"<gpu>{memory}<processes>{process}</processes></gpu>"

    gpus = gpu(0) + gpu(900, "G") + gpu(300, "C") + gpu(300, "C+G") + gpu(20000)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '<nvidia_smi_log>{gpus}</nvidia_smi_log>'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    build_driver(tmp_path, NVML_INIT=9)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [card.in_use for card in cards()] == [False, False, True, True, True]
