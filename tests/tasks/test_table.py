import pkgutil

import pytest

from moerl.cli import app
from moerl.tasks import TASKS


@pytest.mark.parametrize("name", TASKS)
def test_each_task_is_a_command_and_has_its_entry(name):
    assert name in {command.name or command.callback.__name__ for command in app.registered_commands}
    assert pkgutil.resolve_name(TASKS[name].entry).__code__.co_varnames[0] == "job"
