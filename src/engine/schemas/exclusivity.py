"""Finds out whether the branches of a `oneOf` exclude each other, so that it means the same as `anyOf`."""

from itertools import combinations, product

from despina.engine.schemas.reader import SchemaReader
from despina.engine.schemas.variant import NUMBER_KINDS, Scalar, Schema, Variant

_DISCRIMINATOR_DEPTH = 2  # how deep in two objects a key is sought that tells them apart


def are_exclusive(reader: SchemaReader, schema: Schema, kind: str) -> bool:
    """Return whether it is certain that no value of the type `kind` satisfies two of `schema`'s `oneOf`."""
    kinds = NUMBER_KINDS if kind in NUMBER_KINDS else (kind,)
    discriminator = {"discriminator": schema.get("discriminator")}
    branches = []
    all_variants = []
    for branch in schema["oneOf"]:
        variants = []
        for variant in reader.variants([branch]):
            if variant.kind in kinds:
                variants.append(Variant(variant.kind, (*variant.parts, discriminator)))
        branches.append(variants)
        all_variants += variants

    # There may be thousands of branches, too many to compare in pairs. So try the two usual cases first.
    if _are_distinct_constants(all_variants):
        return True
    if kind == "object":
        for key in all_variants[0].required:
            if _tells_apart(reader, key, all_variants):
                return True
    pairs = combinations(branches, 2)
    return all(_are_apart(reader, left, right, _DISCRIMINATOR_DEPTH) for left, right in pairs)


def _are_distinct_constants(variants: list[Variant]) -> bool:
    values: list[Scalar] = []
    for variant in variants:
        values += variant.constants or ()
    if any(variant.constants is None for variant in variants):
        return False
    return len(values) == len(set(values))


def _tells_apart(reader: SchemaReader, key: str, objects: list[Variant]) -> bool:
    """Return whether all of `objects` require `key`, each with constants of its own."""
    values = []
    for variant in objects:
        values += reader.variants(variant.value_schemas(key))
    is_required = all(key in variant.required for variant in objects)
    return is_required and _are_distinct_constants(values)


def _are_apart(reader: SchemaReader, some: list[Variant], others: list[Variant], depth: int) -> bool:
    pairs = product(some, others)
    return not any(_may_overlap(reader, left, right, depth) for left, right in pairs)


def _may_overlap(reader: SchemaReader, left: Variant, right: Variant, depth: int) -> bool:
    """Return False if it is certain that no value fits both variants."""
    are_numbers = left.kind in NUMBER_KINDS and right.kind in NUMBER_KINDS
    if left.kind != right.kind and not are_numbers:
        return False
    if left.constants is not None:
        return any(map(right.allows, left.constants))
    if right.constants is not None:
        return any(map(left.allows, right.constants))
    if left.kind != "object" or not depth:
        return True
    for key in left.required + right.required:
        left_values = reader.variants(left.value_schemas(key))
        right_values = reader.variants(right.value_schemas(key))
        if _are_apart(reader, left_values, right_values, depth - 1):
            return False
    return True
