import pytest

from daemon_runtime.base.documents import Document
from daemon_runtime.base.errors import InputError

LONG = "x" * 7000
EXPANDING = {
    "a long value": f"a: &a {LONG}\nb: [{'*a, ' * 1700}]",
    "a long key": f"a: &a {LONG}\nb: [{'{*a : 1}, ' * 1700}]",
    "a mapping with a long key": f"a: &a\n  ? {LONG}\n  : 1\nb: [{'*a, ' * 1700}]",
    "a merge": f"a: &a {{k: {LONG}}}\nb: [{'{<<: *a}, ' * 1700}]",
    "a long number": f"a: &a {'1' * 4000}\nb: [{'*a, ' * 1700}]",
    "empty lists": f"a: &a [{'[], ' * 2000}]\nb: [{'*a, ' * 2000}]",
    "many documents": f"---\na: &a {'x' * 900}\nb: [{'*a,' * 300}]\n" * 50,
    "a tag's prefix": f"%TAG !a! tag:{LONG}\n---\n[{'!a!b c, ' * 1700}]",
    "a tag's prefix, later": f"a: 1\n...\r%TAG !a! tag:{LONG}\n---\n[{'!a!b c, ' * 1700}]",
}


@pytest.mark.parametrize("case", EXPANDING)
def test_a_document_far_larger_than_its_file_is_refused(case):
    with pytest.raises(InputError, match=r"^g.yaml:\d+: .*expand too far"):
        Document(EXPANDING[case], "g.yaml")


def test_a_hundred_agents_may_share_one_list():
    tools = ", ".join(f"tool:github:list_things_{number}" for number in range(100))
    others = "".join(f"- match_sub: agent-{number}@example.org\n  capabilities: *tools\n" for number in range(100))
    [grants] = Document(f"- match_sub: heron\n  capabilities: &tools [{tools}]\n{others}", "g.yaml").values
    assert [len(grant["capabilities"]) for grant in grants] == [100] * 101
