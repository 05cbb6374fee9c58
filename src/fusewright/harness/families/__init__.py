"""The cases of each operator family. A new family adds a folder here, and its name below."""

from fusewright.harness.families import attention, gdn, mla, moe, pairformer, rope, trimul

FAMILIES = {each.FAMILY.name: each.FAMILY for each in (mla, moe, rope, attention, trimul, gdn, pairformer)}
