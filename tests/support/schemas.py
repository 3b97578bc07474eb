"""Random JSON schemas, each with a maker of values that are likely to be valid for it."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

LETTERS = "abcXYZ019 _-./\"\\\n\t\x00\x1f\x7f&'üßЖ東\u2028\uffff😀\U0010ffff"
KEYS = ["name", "name ", "age", "a", "ab", "größe", "東京", "😀", "a/b", 'say "hi"', "tab\t", "$ref", "type"]
NUMBERS = [0, 1, -1, 7, 10, 99, 100, 255, -40, 2**53, 0.0, -0.0, 0.5, -0.25, 1.0, 99.99, 0.001, 1234.5678]
NUMBERS += [1e-07, -1e-07, 2.5e-05, 1e16, -1.5e16, 1.2345678901234567e22, 5e-324, 1.7976931348623157e308]
# Each pattern has strings that match it. They also serve as strings that the others may not match.
PATTERNS = {
    r"^[a-zü]+$": ["zürich", "a"],
    r"^\d{2,4}(-\w+)?$": ["12", "2024-a_b"],
    r"ü|😀": ["Zürich", "a😀\n"],
    r"^[^a-z]*$": ["", '東"\\\n', "😀/"],
    r"^https?://.+\.ch$": ["https://zürich.ch"],
    r"(^|,)a(,|$)": ["a", "b,a,ß"],
    r"^[\u4e00-\u9fff😀-🙏]{1,3}": ["東京x", "😃"],
    r"^(?=.*\d)(?!.*ü).{3,}$": ["ab1", "Ж9ß"],
    r"(?i)^straße\s\S+?$": ["STRAßE 1"],
    r"^[\]\\.^-]\$|\t$": ["]$", "\\$ x", "a\t"],
}
FORMATS = {"date": ["2024-02-29", "1999-12-31"], "ipv4": ["10.0.0.255"], "ipv6": ["::1", "1::ffff:1.2.3.4"]}


class Sample(NamedTuple):
    schema: dict | bool
    make: Callable


def random_text(rng, least=0, most=5):
    return "".join(rng.choices(LETTERS, k=rng.randint(least, most)))


def random_value(rng, depth=2):
    """Return any JSON value. Its objects have one key, and so no order."""
    values = [None, True, False, rng.choice(NUMBERS), random_text(rng), random_text(rng), [], {}]
    if depth:
        values += [[random_value(rng, depth - 1)], {rng.choice(KEYS): random_value(rng, depth - 1)}]
    return rng.choice(values)


class SchemaMaker:
    def __init__(self, rng):
        self.rng, self.definitions = rng, {}

    def root(self):
        schema, make = self.object(3)
        return Sample(schema | {"$defs": self.definitions}, make)

    def some(self, **keywords):
        return {key: value for key, value in keywords.items() if self.rng.random() < 0.4}

    def any(self, depth):
        leaves = [self.text, self.pattern, self.number, self.number, self.constants, self.anything]
        others = [self.object, self.object, self.array, self.union, self.reference, self.intersection]
        return self.rng.choice(leaves + others * (depth > 0))(depth - 1)

    def anything(self, _):
        return Sample(self.rng.choice([True, {}]), lambda: random_value(self.rng))

    def text(self, _):
        if self.rng.random() < 0.2:
            name = self.rng.choice(list(FORMATS))
            return Sample({"type": "string", "format": name}, lambda: self.rng.choice(FORMATS[name]))
        schema = {"type": "string"} | self.some(minLength=2, maxLength=3)
        return Sample(schema, lambda: random_text(self.rng, 2, schema.get("maxLength", 8)))

    def pattern(self, _):
        pattern = self.rng.choice(list(PATTERNS))
        schema = {"type": "string", "pattern": pattern} | self.some(maxLength=20)
        return Sample(schema, lambda: self.rng.choice(PATTERNS[pattern]))

    def number(self, _):
        kind = self.rng.choice(["integer", "number", "number"])
        pool = [one for one in NUMBERS if kind == "number" or isinstance(one, int)]
        low, middle, high = sorted([*self.rng.sample(NUMBERS, 2), self.rng.choice(pool)])
        schema = self.some(minimum=low, maximum=high)
        if low < middle < high:
            schema |= self.some(exclusiveMinimum=low, exclusiveMaximum=high)
        if middle not in pool or isinstance(middle, float) != (kind == "number"):
            kind = "number"
        inside = [one for one in pool if low < one < high] + [middle]
        return Sample({"type": kind} | schema, lambda: self.rng.choice(inside))

    def constants(self, _):
        values = [random_value(self.rng) for _ in range(self.rng.randint(1, 4))]
        schema = {"enum": values} if values[1:] else {"const": values[0]}
        return Sample(schema, lambda: self.rng.choice(values))

    def array(self, depth):
        first, item = [self.any(depth) for _ in range(self.rng.choice([0, 0, 2]))], self.any(depth)
        schema = {"type": "array", "items": item.schema} | self.some(minItems=1, maxItems=3)
        schema |= {"prefixItems": [one.schema for one in first]} if first else {}

        def make():
            count = self.rng.randint(schema.get("minItems", 0), schema.get("maxItems", 5))
            return [one.make() for one in [*first, *[item] * count][:count]]

        return Sample(schema, make)

    def object(self, depth, keys=KEYS, may_close=True):
        listed = {key: self.any(depth) for key in self.rng.sample(keys, self.rng.randint(0, 4))}
        required = [key for key in listed if self.rng.random() < 0.4]
        schema = {"type": "object", "properties": {key: one.schema for key, one in listed.items()}}
        schema["required"] = self.rng.sample(required, len(required))
        further = {}
        if may_close:
            other, special = self.any(0), self.any(0)
            schema |= self.some(additionalProperties=other.schema, patternProperties={"^ü": special.schema})
            schema |= self.some(additionalProperties=False)
            further = {"über": special} if "patternProperties" in schema else {}
            further |= {"öther": other} if schema.get("additionalProperties") is not False else {}
            if self.rng.random() < 0.2:
                schema |= self.some(minProperties=min(1, len(listed)), maxProperties=len(required) + 1)

        def make():
            members = (listed | further).items()
            return {key: one.make() for key, one in members if key in required or self.rng.random() < 0.6}

        return Sample(schema, make)

    def union(self, depth):
        options = [self.any(depth), self.any(depth), Sample({"type": "null"}, lambda: None)]
        return Sample({"anyOf": [one.schema for one in options]}, lambda: self.rng.choice(options).make())

    def intersection(self, depth):
        first, second = self.object(depth, KEYS[::2], False), self.object(depth, KEYS[1::2], False)
        return Sample({"allOf": [first.schema, second.schema]}, lambda: first.make() | second.make())

    def reference(self, depth):
        """Refer to a schema, or to a list of itself."""
        target, name = self.any(depth), f"d{len(self.definitions)}"
        reference = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = {"anyOf": [target.schema, {"type": "array", "items": reference}]}
        return Sample(reference, lambda: self.rng.choice([target.make(), [[target.make()]]]))


def mutated(rng, value):
    """Return `value` with one part replaced or left out."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        if isinstance(value, str) and rng.random() < 0.7:
            return rng.choice([value[1:], value + random_text(rng, 1, 1), *rng.choice([*PATTERNS.values()])])
        return rng.choice(NUMBERS) if type(value) in (int, float) else random_value(rng)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del copy[key]
    else:
        copy[key] = mutated(rng, value[key])
    return copy


def spellings(value):
    """Return `value` as json.dumps writes it, and with the other escapes that encoders use."""
    escaped = json.dumps(value)
    capitals = re.sub(r"\\(u....|.)", lambda one: one[0][:2] + one[0][2:].upper(), escaped)
    return [
        escaped,
        json.dumps(value, ensure_ascii=False),
        json.dumps(value, ensure_ascii=False, indent=2),
        json.dumps(value, separators=(",", ":")),
        capitals.replace("/", r"\/").replace("&", r"\u0026"),
    ]
