"""`python -m podlease.testing`: serve an emulator until interrupted, then print the bill."""

import argparse
import math
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

from podlease.errors import InputError
from podlease.providers.local.provider import model_maker
from podlease.settings import load_settings
from podlease.testing.machines.catalog import GPU_TYPES, POOLS
from podlease.testing.machines.emulator import BaseEmulator
from podlease.testing.machines.faults import Faults, Host
from podlease.testing.runpod.server import serve
from podlease.testing.vast import Traps, serve_vast


def _amount(text: str) -> float:
    try:
        if math.isfinite(value := float(text)) and value >= 0:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def _stock(text: str) -> str:
    names = [*POOLS, *(gpu.id for gpu in GPU_TYPES)]
    for name in names:
        if f" {name}".lower().endswith(f" {text.strip()}".lower()):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is no pool or GPU type. Choose from: {', '.join(names)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m podlease.testing",
        description="Serve a provider's emulator on loopback, to rehearse a job at no cost. Its pods run here.",
    )
    add = parser.add_argument
    add("--provider", choices=("runpod", "vast"), default="runpod", help="default: runpod")
    add("--port", type=int, default=0, help="default: any free one")
    add("--python", default=sys.executable, help="what python3 means on a pod (default: this one)")
    add("--path", action="append", default=[], metavar="FOLDER", help="goes in front of a pod's PATH")
    add = parser.add_argument_group("faults").add_argument
    add("--no-stock", action="append", default=[], type=_stock, metavar="TYPE|POOL", help="may be repeated")
    add("--no-balance", action="store_true", help="creates are refused for lack of credit")
    add("--unclear-create", action="store_true", help="the first create answers 500, with the pod made")
    add("--deletes-fail", type=_amount, default=0, metavar="SECONDS", help="counted from the first delete")
    add(
        "--boot-delay",
        type=_amount,
        default=0,
        metavar="SECONDS",
        help="a silent wait before each pod starts",
    )
    add("--pull", type=_amount, default=0, metavar="SECONDS", help="how long each pod's image pull takes")
    add("--cost-factor", type=_amount, default=1, metavar="X", help="bill X times the list price")
    add("--never-starts", action="store_true", help="the first pod's container never starts")
    add("--bad-host", action="store_true", help="the next pod has no GPU")
    add = parser.add_argument_group("faults of --provider vast").add_argument
    add("--false-failure", action="store_true", help="the first create answers `success: false`, and rents")
    add("--two-factor", action="store_true", help="two-factor login locks the key out")
    add("--daily-rows", type=int, metavar="N", help="the quota of search results (default: 20000)")
    return parser


def _faults(options: argparse.Namespace) -> Faults:
    def host(never_starts: str | None = None, gpu_count: int | None = None) -> Host:
        return Host(
            options.boot_delay,
            never_starts,
            cost_factor=options.cost_factor,
            gpu_count=gpu_count,
            pull_seconds=options.pull,
        )

    faults = Faults(no_stock=set(options.no_stock), no_balance=options.no_balance, host=host())
    if options.never_starts:
        faults.next_hosts.append(host(never_starts="error pulling image: unexpected EOF"))
    if options.bad_host:
        faults.next_hosts.append(host(gpu_count=0))
    if options.unclear_create:
        faults.fail("create", 500, times=1, takes_effect=True)
    if options.deletes_fail:
        faults.fail("delete", 500, seconds=options.deletes_fail)
    return faults


def _serve(options: argparse.Namespace) -> AbstractContextManager[BaseEmulator]:
    traps = Traps(two_factor=options.two_factor, false_failures=int(options.false_failure))
    if options.daily_rows is not None:
        traps.daily_rows = options.daily_rows
    common = {name: getattr(options, name) for name in ("port", "python", "path")}
    common |= {"faults": _faults(options), "pod_env": model_maker(load_settings().cache)}
    if options.provider == "vast":
        return serve_vast(traps=traps, **common)
    if traps != Traps():
        raise InputError("--false-failure, --two-factor and --daily-rows go with --provider vast")
    return serve(**common)


def _print_bill(emulator: BaseEmulator) -> None:
    bill, now = emulator.bill(), emulator.world.now()
    for pod in emulator.history:
        end = (
            f"deleted by the {pod.deleted_by}"
            if pod.deleted_by
            else "STILL BILLING"
            if pod.billing
            else "stopped"
        )
        print(
            f"{pod.id}  {pod.count} x {pod.gpu.id}  {pod.cloud}  ${pod.cost:.2f}/h  "
            f"{pod.billed_seconds(now):.0f} s  ${bill[pod.id]:.4f}  {end}",
            file=sys.stderr,
        )
    print(
        f"Pretend bill: ${sum(bill.values()):.4f}. Pods made: {len(bill)}. Pods left: {len(emulator.pods)}.",
        file=sys.stderr,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        with _serve(options) as emulator:
            stop = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            for name, value in emulator.env.items():
                print(f"export {name}={shlex.quote(value)}", flush=True)
            print(
                f"In another shell, paste these lines and run: podlease run job.yaml --provider {options.provider}",
                file=sys.stderr,
            )
            print("Ctrl-C here ends the rehearsal and prints its bill.", file=sys.stderr)
            while not stop.wait(0.2):
                pass
    except InputError as error:
        parser.error(str(error))
    _print_bill(emulator)
    return 1 if emulator.pods else 0


if __name__ == "__main__":
    sys.exit(main())
