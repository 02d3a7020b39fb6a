import pytest

pytest.register_assert_rewrite(f"{__name__}.traffic", f"{__name__}.dialects")
