"""All that runs inside a sandbox. The rest of moerl is not there, so these modules import each other relatively.

A `script` simply runs, and `calls` applies one function to lists of arguments; their output is compared outside. For
asserts, two sandboxes talk over their standard streams: the `solution` holds the response's code, and the `judge` holds
the tests and gives the verdict as its exit status. Only data crosses, so the solution sees no expected value and takes
no part in any comparison.
"""

PASSED, FAILED, UNUSABLE = 40, 41, 42
