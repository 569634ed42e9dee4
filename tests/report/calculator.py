"""What the tests of `samestep goodput` share."""

import json


def ask(command, flags, *more):
    return json.loads(command("goodput", "--json", *flags.split(), *more))


def shares(answer):
    return [cost["share"] for cost in answer["strategies"].values()]


def write_trace(path, faults):
    path.write_text("node,start_h,end_h\n" + "".join(f"{node},{start},{end}\n" for node, start, end in faults))
    return path
