import pytest

pytest.register_assert_rewrite("durable_support")
