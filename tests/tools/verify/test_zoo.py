"""Every architecture that the project serves is fed correctly."""

import pytest

from lit_mm.families.registry import family_of
from lit_mm.tools.verify.verify import verify
from tests.families.zoo import all_models

MODELS = all_models()
NOTHING_FLAT = {name for name in MODELS if "gemma" in name} | {"glm4v", "lfm2_vl"}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_model_passes_and_is_packed_only_where_that_changes_nothing(name):
    processor, config = MODELS[name]()
    family = family_of(processor, config)
    report = verify(processor, config, codec=None, video="native" if family.video else "frames")
    print(*report.results.values(), report.refused, sep="\n")
    statuses = {check: result.status for check, result in report.results.items()}
    packed, fast = statuses.pop("packed"), statuses.pop("fast")
    assert fast == ("skipped" if name in NOTHING_FLAT else "passed"), report.results["fast"]
    assert set(statuses.values()) == {"passed"}, report.faults
    assert packed == ("refused" if family.cannot_pack else "passed"), report.results["packed"]
    assert packed == "passed" or not family.packing_is_proven
