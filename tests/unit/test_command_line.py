import pytest
from torch.distributed.run import get_args_parser

from samestep._cli import run, torchrun_flags
from samestep._cli.parsing import duration
from tests.harness import SCRIPTS, samestep

NOT_FOR_JOBS = ("help", "print_completion")
THEIRS = [action for action in get_args_parser()._actions if action.option_strings and action.dest not in NOT_FOR_JOBS]


def parse_both(arguments):
    theirs = vars(get_args_parser().parse_args(arguments))
    ours, command = run.parse(run.make_parser(), arguments)
    assert command == [theirs.pop("training_script"), *theirs.pop("training_script_args")]
    theirs.pop("print_completion", None)
    if theirs["master_port"] == 29500:  # the default in torch 2.11; later releases and we may choose a free port
        theirs["master_port"] = None
    assert {name: getattr(ours, name) for name in theirs} == theirs
    return ours


@pytest.mark.parametrize("action", THEIRS, ids=lambda action: action.dest)
def test_each_torchrun_flag_parses_as_in_torch(action, monkeypatch):
    value = (
        []
        if action.nargs == 0
        else [action.choices[1] if action.choices else "1,,2,3" if "filters" in action.dest else "3"]
    )
    for spelling in action.option_strings:
        options = parse_both([spelling, *value, "train.py", "--steps", "3"])
        parse_both([*torchrun_flags.write(options), "train.py"])
        assert vars(run.parse(run.make_parser(), [*torchrun_flags.write(options), "x"])[0]) == vars(options)
    monkeypatch.setenv(f"PET_{action.dest.upper()}", value[0] if value else "1")
    parse_both(["train.py"])


def test_the_scripts_own_flags_are_left_alone():
    _, command = run.parse(run.make_parser(), ["--nnod", "1", "-m", "pkg.train", "--log", "3", "--spares", "x", "-h"])
    assert command == ["pkg.train", "--log", "3", "--spares", "x", "-h"]


def test_durations():
    assert [duration(text) for text in ("90", "90s", "15m", "2h", "0.5")] == [90, 90, 900, 7200, 0.5]


PROBE = SCRIPTS / "probe.py"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "a command is needed"),
        (["train"], 2, "no command 'train'"),
        (["run"], 2, "a script is needed"),
        (["run", "missing.py"], 2, "'missing.py' does not exist"),
        (["run", "--bogus", "3", PROBE], 2, "no option --bogus"),
        (["run", "--spares", "-1", PROBE], 2, "not a whole number"),
        (["run", "--hang-timeout", "soon", PROBE], 2, "not a duration"),
        (["run", "--nproc-per-node", "0", PROBE], 2, "give a number from 1"),
        (["run", "--nnodes", "2", PROBE], 2, "SAMESTEP_TOKEN"),
        (["run", "--nnodes", "2", "--standalone", PROBE], 2, "is for one node"),
        (["run", "--nnodes", "2", "--rdzv-endpoint", "fd00::1:80", PROBE], 2, "in brackets"),
        (["run", "--nnodes", "2", "--rdzv-backend", "zookeeper", PROBE], 2, "static, c10d, etcd"),
        (["run", "--nnodes", "2", "--rdzv-backend", "etcd", PROBE], 2, "its own --rdzv-id"),
        (["run", "--rdzv-conf", "join_timeout=soon", PROBE], 2, "give seconds"),
        (["run", "--tee", "9", PROBE], 2, "give 0 to 3"),
        (["run", "--signals-to-handle", "SIGNOPE", PROBE], 2, "SIGNOPE"),
        (["run", "--run-dir", PROBE, PROBE], 1, "choose another --run-dir"),
        (["run", "--status-page", "somewhere:99999", PROBE], 2, "an IP address and a port"),
        (["drill", "missing.py"], 2, "does not exist"),
        (["migrate"], 2, "--rank"),
        (["migrate", "--rank", "1"], 1, "there is no run"),
        (["status", "nowhere"], 1, "not a run directory"),
        (["migrate", SCRIPTS.parent / "samples" / "run-1", "--rank", "1"], 1, "no job is running"),
    ],
)
def test_bad_input_gets_one_line(arguments, status, cause, tmp_path):
    done = samestep(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.stderr
    assert cause in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["run", "status", "migrate", "report", "drill", "goodput"])
def test_help_has_an_example(command):
    assert f"example:\n  samestep {command}" in samestep(command, "--help").stdout
