"""The cases of each operator family. A new family adds a folder here, and its name below."""

from fusewright.harness.families import attention, mla, moe, rope, trimul

FAMILIES = {family.name: family for family in (mla.FAMILY, moe.FAMILY, rope.FAMILY, attention.FAMILY, trimul.FAMILY)}
