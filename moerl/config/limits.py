"""The most that moerl reads. Each is far above real use; docs/configuration.md lists them."""

RECIPE_CHARACTERS = 2**20
"""Of one file or override, with its aliases written out."""
RECIPE_VALUES = 20_000
EXTENDS = 32
NESTING = 64
"""Of lists and mappings, in a recipe or a row."""
ROW_CHARACTERS = 2**28
"""Some coding sets have rows with 100 MB of tests."""
DOCUMENT_CHARACTERS = 2**30
"""Of a JSON file that is not one row to a line, as it is read whole."""
TEXT_CHARACTERS = 2**21
"""Of a prompt or a response: about half a million tokens."""
