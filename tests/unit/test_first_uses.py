"""What a spare parses ahead serves its replacement."""

import re

import msgspec
from torch._dynamo import funcname_cache
from torch.nn.modules import linear

from samestep._protocol.messages import Parsed
from samestep._worker import first_uses
from samestep._worker.state.unattached import bytecode

SCRIPT = """
def main():
    {name}.seen = True
    return first_uses.list_parsed()
parsed = main()
"""


def write_script(path, name):
    path.write_text(SCRIPT.format(name=name))
    return compile(path.read_bytes(), str(path), "exec", dont_inherit=True)


def as_sent(parsed):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(parsed), type=Parsed)


def test_the_running_functions_are_analysed_ahead_and_an_edit_is_noticed(tmp_path):
    path = tmp_path / "train.py"
    variables = {"__name__": "__main__", "first_uses": first_uses}
    exec(write_script(path, "main"), variables)
    parsed = as_sent(variables["parsed"])
    own = tuple(function for function in parsed.functions if function[0] == str(path))
    assert [line for _, line in own] == [1, 2]

    first_uses.parse_ahead(Parsed(functions=(("/no/such/file.py", 1), *own)))
    misses = bytecode._instructions.cache_info().misses
    assert bytecode.assigned_attributes(write_script(path, "main"), of_self=False) == {"seen"}
    assert bytecode._instructions.cache_info().misses == misses
    assert not bytecode.assigned_attributes(write_script(path, "self"), of_self=False)


def test_patterns_and_traced_files_are_parsed_ahead(monkeypatch):
    monkeypatch.setattr(funcname_cache, "cache", {})
    re.compile("shard-[0-9]+", re.IGNORECASE)
    re.compile("\udc80")
    for path in (linear.__file__, __file__):
        funcname_cache.get_funcname(path, 1)
    parsed = as_sent(first_uses.list_parsed())

    re.purge()
    funcname_cache.clearcache()
    first_uses.parse_ahead(Parsed(patterns=(("(", 0), *parsed.patterns), traced_files=parsed.traced_files))
    assert (str, "shard-[0-9]+", re.IGNORECASE) in re._cache
    assert list(funcname_cache.cache) == [linear.__file__], "the user's files may be edited before a failure"
