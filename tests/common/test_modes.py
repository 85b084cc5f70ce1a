import pytest

from rankguard import UsageError
from rankguard.common.modes import MODES, modes_from


@pytest.mark.parametrize("variable", ["RANKGUARD_MODES", "MS_ENABLE_TFT"])
@pytest.mark.parametrize(
    ("text", "enabled"),
    [
        ("{TTP:1,UCE:1,ARF:1}", {"TTP", "UCE", "ARF", "RSC"}),
        (" { ARF: 1 , HCCE : 1, }\r\n", {"ARF", "TTP", "RSC", "HCCE"}),
        ("UCE:1", {"UCE", "TTP"}),
        ("TTP:1,ARF:0", {"TTP"}),
        ("{TRE:2, TRE_SNAPSHOT_STEPS:7}", {"TRE"}),
        ("{TRE:1,TSP:1,HCCE:1}", {"TRE", "TSP", "HCCE"}),
        ("{ATO:1,ATO_PATH:./a.json,ATO_THRESHOLD:10}", {"ATO"}),
        ("{}", set()),
        ("", set(MODES)),
    ],
)
def test_modes(variable, text, enabled):
    assert set(modes_from({variable: text}).enabled) == enabled


def test_our_own_variable_wins():
    assert str(modes_from({"RANKGUARD_MODES": "HCCE:1", "MS_ENABLE_TFT": "ARF:1"})) == "HCCE (from RANKGUARD_MODES)"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("TRE:10", "bad value in 'TRE:10'"),
        ("XTTP:1", "unknown key in 'XTTP:1'"),
        ("TTP:1,TTP:0", "TTP is given twice"),
        ("arf:1", "did you mean ARF"),
        ('{"TTP":1}', "unknown key"),
        ("{UCE}", "'UCE' is not KEY:VALUE"),
        ("ARF:1 UCE:1", "bad value"),
        ("{ARF:1", "braces"),
        ("TRE:2", "needs TRE_SNAPSHOT_STEPS"),
        ("TRE:2,TRE_SNAPSHOT_STEPS:0", "above 0"),
        ("ATO:1,ATO_THRESHOLD:9", "from 10 up"),
        ("ARF:1,RSC:0", "contradicts RSC:0"),
    ],
)
def test_bad_items_are_named(text, named):
    with pytest.raises(UsageError, match=f"MS_ENABLE_TFT: .*{named}"):
        modes_from({"MS_ENABLE_TFT": text})
