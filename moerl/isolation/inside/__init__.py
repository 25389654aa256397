"""The code that runs inside a sandbox. Begin with `start`, which hands a request to the module of its role.

A `script` simply runs, and `calls` applies one function to lists of arguments; their output is compared outside. For
asserts, two sandboxes talk over their standard streams: the `solution` holds the response's code, and the `judge` holds
the tests and gives the verdict as its exit status. Only data crosses, so the solution sees no expected value and takes
no part in any comparison. The judge guards the expected values that the solution could steer all the same: `flow` finds
them, for `inputs` and `objects`.

The rest of moerl is not in the sandbox, so these modules import each other relatively. They must stay light to import.
"""

PASSED, FAILED, UNUSABLE = 40, 41, 42
"""The judge's exit statuses. `UNUSABLE` says that the tests are at fault, and not the solution."""
