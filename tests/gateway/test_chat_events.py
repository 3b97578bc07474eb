from despina.gateway.chat_events import PartEnded, PartGrew, PartSplitter
from despina.gateway.deltas import Delta
from despina.gateway.toolbox import Toolbox


def parts_of(*steps):
    """Each step is a delta's text, its calls' fragments and its finish reason."""
    splitter = PartSplitter(Toolbox(), shows_reasoning=True)
    parts = []
    text = ""
    for new_text, fragments, reason in steps:
        for event in splitter.add(Delta(0, 0, new_text, reason, 1, 1, tool_call_deltas=fragments)):
            if isinstance(event, PartGrew):
                text += event.text
            elif isinstance(event, PartEnded):
                parts.append((event.part.tool.name, text, event.is_whole))
                text = ""
    return parts


def first(index, name, arguments):
    return {"index": index, "id": f"call_{index}", "name": name, "arguments": arguments}


def test_a_call_ends_before_the_text_and_the_call_that_come_in_the_same_delta():
    parts = parts_of(
        ("Wait", [first(0, "a", "{")], None),
        ("And", [{"index": 0, "arguments": "}"}, first(1, "b", "{")], "length"),
    )
    assert parts == [("", "Wait", True), ("a", "{}", True), ("", "And", True), ("b", "{", False)]


def test_a_call_is_whole_if_its_arguments_are():
    assert parts_of(("", [first(0, "a", "{}")], "length")) == [("a", "{}", True)]
    assert parts_of(("", [first(0, "a", '{"b')], "stop")) == [("a", '{"b', False)]


def test_a_custom_call_is_whole_only_if_the_model_has_ended_it():
    toolbox = Toolbox()
    toolbox.add({"type": "custom", "name": "say"}, "tools[0]")
    fragments = [{"index": 0, "id": "a", "name": "say", "input": "Hi"}]
    for reason in ("tool_calls", "stop", "length"):
        delta = Delta(0, 0, "", reason, 1, 1, tool_call_deltas=fragments)
        *_, ended = PartSplitter(toolbox, shows_reasoning=True).add(delta)
        assert ended.is_whole == (reason == "tool_calls")


def test_calls_come_whole_from_a_model_whose_config_lacks_their_deltas():
    splitter = PartSplitter(Toolbox(), shows_reasoning=True)
    events = []
    for name in "ab":
        call = {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        events += splitter.add(Delta(0, 0, "", None, 1, 1, tool_calls=[call]))
    grown = [(event.part.call_id, event.text) for event in events if isinstance(event, PartGrew)]
    assert grown == [("a", "{}"), ("b", "{}")]
