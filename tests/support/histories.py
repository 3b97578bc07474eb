"""Histories as agents record them: items in any order, with every oddity that a server is sent."""

import json

from tests.support.media import image_part, text_part
from tests.support.tool_models import tool, typed

# An edit of files, in the shape that coding agents give it.
PATCH_GRAMMAR = r"""
start: "*** Begin Patch" LF edit+ "*** End Patch" LF?
edit: addition  // a comment
    | "*** Delete File: " path LF -> removal
addition: "*** Add File: " path LF ("+" /(.*)/ LF)+
path: /(.+)/

%import common.LF
"""
PATCH = (
    '*** Begin Patch\n*** Add File: a "b".py\n+print("é\\n", "😀")\n+\n*** Delete File: c\n*** End Patch\n'
)


def custom_tool(name, syntax=None, definition=""):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": name, "format": grammar if syntax else None}}


PATCH_TOOL = custom_tool("patch", "lark", PATCH_GRAMMAR)
# Schemas of one argument that are malformed, or that no grammar can hold, each with a value that must pass.
LAX = {
    "least integer": (typed("integer", minimum=-(2**63), maximum=2**63 - 1), -(2**63)),
    "any float": (typed("number", minimum=-1.7976931348623157e308, maximum=1.7976931348623157e308), -2.5),
    "empty enum": (typed("string", enum=[]), "a"),
    "enum of another type": (typed("string", enum=[1, 2]), "a"),
    "unknown type": (typed("dict"), {"a": 1}),
    "null required": (typed("object", properties={"a": typed("integer")}, required=None), {"a": 1}),
    "required as a flag": (typed("object", properties={"a": typed("integer")}, required=True), {"a": 1}),
    "dangling reference": ({"$ref": "#/$defs/Gone"}, [1]),
    "remote reference": ({"$ref": "other.json#/a"}, 1),
    "circular reference": ({"$ref": "#/properties/odd"}, 1),
    "no schema": ("string", "a"),
    "null": (None, 1),
    "list of properties": (typed("object", properties=["a"]), {"a": 1}),
    "null items": (typed("array", items=None), [1, "a"]),
    "no items": (typed("array"), [1, "a"]),
    "several types": (typed(["integer", "null"], description=None), 1),
    "empty union": ({"anyOf": []}, 1),
    "bound as text": (typed("integer", minimum="0", multipleOf=0), -1),
    "crossed bounds": (typed("string", minLength=3, maxLength=2), "a"),
    "contradiction": ({"allOf": [typed("string"), typed("integer")]}, 1),
    "broken pattern": (typed("string", pattern="(", enum=["a"]), "a"),
    "broken key pattern": (typed("object", patternProperties={"(": typed("integer")}), {"a": 1}),
    "key that looks behind": (typed("object", patternProperties={r"\ba": typed("integer")}), {"a": 1}),
}
LAX_TOOLS = [tool(f"lax{index}", odd=schema) for index, (schema, _) in enumerate(LAX.values())]
ODD_ARGUMENTS = [None, "", "null", "[]", [], "[1]", 7, '{"city": "Par', json.dumps('{"city": "Paris"}'), {}]


class History:
    """A random conversation. Each of its `words` is in one text that the model must get to read."""

    def __init__(self, rng, typed_text="", image=None):
        """`typed_text` is added to all that a user or a tool says, who may also show the `image`."""
        self._rng, self._typed_text, self._image = rng, typed_text, image
        self._call_ids, self.words, self.num_images = [], [], 0
        makers = [self._system, self._user, self._answer, self._thought, *[self._calls, self._result] * 2]
        self.messages = [rng.choice(makers)() for _ in range(rng.randrange(10))]
        ending = {"role": rng.choice(["user", "user", "developer"]), "content": self._word("said")}
        self.messages.insert(rng.choice([len(self.messages), rng.randint(0, len(self.messages))]), ending)

    def _word(self, kind):
        self.words.append(f"{kind}{len(self.words)};")
        return self.words[-1]

    def _content(self, kind, is_typed=False):
        rng, added = self._rng, self._typed_text * is_typed
        form = rng.choice(["text", "text", "text", "parts", "nothing"])
        if form == "nothing":
            return rng.choice([None, "", [], [{"type": "text", "text": None}]])
        if form == "text":
            return self._word(kind) + added
        parts = [text_part(self._word(kind) + added) for _ in range(rng.randint(1, 2))]
        if is_typed and self._image:
            parts.insert(rng.randint(0, len(parts)), image_part(self._image))
            self.num_images += 1
        return parts

    def _system(self):
        return {"role": self._rng.choice(["system", "developer"]), "content": self._content("rule")}

    def _user(self):
        return {"role": "user", "content": self._content("question", is_typed=True)}

    def _answer(self):
        # It is not among the words, since some templates write no text beside a call.
        content = self._rng.choice([None, "Sure.", [{"type": "refusal", "refusal": "No."}]])
        return {"role": "assistant", "content": content}

    def _thought(self):
        as_part = {"content": [{"type": "thinking", "thinking": "Hmm."}]}
        return {"role": "assistant"} | self._rng.choice([{"reasoning": "Hmm."}, as_part])

    def _calls(self):
        return {"role": "assistant", "tool_calls": [self._call() for _ in range(self._rng.randint(1, 3))]}

    def _call(self):
        rng = self._rng
        self._call_ids.append(rng.choice(["call_0", *[f"call_{len(self._call_ids)}"] * 5]))
        if rng.random() < 0.2:
            custom = {"name": "patch", "input": self._word("input")}
            return {"id": self._call_ids[-1], "type": "custom", "custom": custom}
        arguments = rng.choice(ODD_ARGUMENTS)
        if rng.random() < 0.6:
            arguments = json.dumps({"city": self._word("argument")})
        function = {"name": "get_weather", "arguments": arguments}
        return {"id": self._call_ids[-1], "type": "function", "function": function}

    def _result(self):
        call_id = self._rng.choice(self._call_ids[-4:] or ["lost"])
        return {"role": "tool", "tool_call_id": call_id, "content": self._content("result", is_typed=True)}
