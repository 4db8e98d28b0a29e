import copy
import sys
from unittest.mock import patch

import pytest

from vitscale.config.plugins import registered


@pytest.fixture(autouse=True)
def _own_registry(tmp_path):
    """Other tests, and the manual's list of settings, must see only the built-ins."""
    with patch.dict(registered, copy.deepcopy(registered)), patch.object(sys, "path", sys.path[:]):
        yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
