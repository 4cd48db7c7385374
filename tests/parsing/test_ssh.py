import pytest

from podlease.parsing.ssh import parse_command, parse_hosts


def test_hosts_are_aliases_or_have_a_user_and_a_port():
    hosts = parse_hosts(" box1, me@box2:2222,,box1,ann@corp.example@10.0.0.7,[::1]:22,")
    assert [(host.destination, host.port) for host in hosts] == [
        ("box1", None),
        ("me@box2", 2222),
        ("ann@corp.example@10.0.0.7", None),
        ("::1", 22),
    ]


@pytest.mark.parametrize(
    "written",
    [
        *(
            "-oProxyCommand=x",
            "-v",
            "-l@box",
            "me@-box",
            "box -v",
            "box;id",
            "$(id)",
            "`id`@box",
            "a'b",
            "a\nb",
        ),
        *("a%h", "a/b", "ssh://box", "box:", "box:0", "box:65536", "box:٢٢", "böx", "@box", "::1", "a" * 256),
    ],
)
def test_a_host_that_could_be_an_option_or_shell_text_is_refused(written):
    with pytest.raises(ValueError, match="is no host"):
        parse_hosts(f"box1,{written}")


def test_the_command_is_a_program_and_its_options():
    assert parse_command("ssh -F 'my config'") == ["ssh", "-F", "my config"]
    for bad in ("-F config", "ssh 'open", "''"):
        with pytest.raises(ValueError, match=r"quote|expected a program"):
            parse_command(bad)
