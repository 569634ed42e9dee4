"""Compares what a node would run with what the job runs."""

import hashlib
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from samestep._protocol.program import JobProgram, Program

_CURE = "give every node the same, and give a second job its own --run-dir"
# --lr, -n, --lr=3 or Hydra's model.size=3, but not -0.5.
_OPTION = re.compile(r"(--?[^\W\d][\w.-]*)(?:=(.*))?|([+~]*[^\W\d][\w./@-]*)=(.*)", re.DOTALL)


def common_to(programs: Sequence[Program]) -> JobProgram:
    """Of the nodes that start the job, which all have one script."""
    first, *others = [_digests_by_place(arguments) for arguments in {program.arguments for program in programs}]
    free = {place for other in others for place, _ in other.items() ^ first.items()}
    fixed = {place: digest for place, digest in sorted(first.items()) if place not in free}
    one = programs[0]
    return JobProgram(one.protocol, one.script, one.accelerate_config, fixed, tuple(sorted(free)))


def why_different(theirs: Program, job: JobProgram, example: Program) -> str | None:
    """The job's arguments are named from `example`, if that node has them."""
    return why_other_script(theirs, job) or _why_other_arguments(theirs, job, example)


def why_other_script(theirs: Program, job: JobProgram | Program) -> str | None:
    """All but the arguments, in which the first nodes may differ."""
    if theirs.protocol != job.protocol:
        return (
            f"its samestep protocol is {theirs.protocol or 'an older one'} and the job's is {job.protocol}; "
            "install the same build of samestep on every node"
        )
    if theirs.script != job.script:
        return (
            f"its script {theirs.script_name} has other content than the job's (SHA-256 {theirs.script}..., against "
            f"{job.script}...); {_CURE}"
        )
    if theirs.accelerate_config != job.accelerate_config:
        if not theirs.accelerate_config:
            return f"it has no --accelerate-config, and the job has one; {_CURE}"
        if not job.accelerate_config:
            return f"it has an --accelerate-config, and the job has none; {_CURE}"
        return f"its --accelerate-config has other settings than the job's; {_CURE}"
    return None


def _why_other_arguments(theirs: Program, job: JobProgram, example: Program) -> str | None:
    places = _differing_places(theirs, job)
    if not places:
        return None
    option = _option_of(places[0])
    its_words = _words_of(option, theirs)
    job_words = "other values"
    if not any(_option_of(place) == option for place in job.arguments):
        job_words = "nothing"
    elif not any(_option_of(place) == option for place in _differing_places(example, job)):
        job_words = _words_of(option, example)
    return f"its script's arguments have {its_words} where the job's have {job_words}; {_CURE}"


def _differing_places(program: Program, job: JobProgram) -> list[str]:
    differences = _digests_by_place(program.arguments).items() ^ job.arguments.items()
    return sorted({place for place, _ in differences}.difference(job.free_places))


def _split(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word with the option that it belongs to, so that an option more or less does not shift the others."""
    option = ""
    for argument in arguments:
        found = _OPTION.fullmatch(argument)
        if found is None:
            yield option, argument
            continue
        option, *value = (part for part in found.groups() if part is not None)
        yield from ((option, word) for word in (option, *value))


def _digests_by_place(arguments: Sequence[str]) -> dict[str, str]:
    seen: Counter[str] = Counter()
    digests = {}
    for option, word in _split(arguments):
        digests[f"{option} {seen[option]}"] = hashlib.sha256(word.encode(errors="replace")).hexdigest()[:8]
        seen[option] += 1
    return digests


def _option_of(place: str) -> str:
    return place.rpartition(" ")[0]


def _words_of(option: str, program: Program) -> str:
    words = [word for owner, word in _split(program.arguments) if owner == option]
    return f"`{shlex.join(words)}`" if words else "nothing"
