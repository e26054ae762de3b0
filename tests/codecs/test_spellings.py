"""What `--codec` takes, and what each spelling means."""

import pytest

from speccache import UsageError
from speccache.format.codec import DRAFT_ERRORS, Codec


@pytest.mark.parametrize(
    ("text", "spelled", "aux", "last"),
    [
        ("compact", "compact", 0.01, 0.01),
        ("compact:0.02", "compact:2%", 0.02, 0.02),
        ("compact:aux=30%,last=5%", "compact:aux=30%,last=5%", 0.3, 0.05),
        (" Compact: last = 0.05 , AUX=100% ", "compact:aux=100%,last=5%", 1, 0.05),
        ("compact:aux=30%", "compact:aux=30%,last=1%", 0.3, 0.01),
        ("compact:last=2%", "compact:aux=1%,last=2%", 0.01, 0.02),
        ("compact:unsupervised=20%", "compact:aux=1%,last=1%,unsupervised=20%", 0.01, 0.01),
        ("compact:draft, last=2%", "compact:aux=15%,last=2%", 0.15, 0.02),
        ("compact:draft,unsupervised=15%", "compact:aux=15%,last=5%,unsupervised=15%", 0.15, 0.05),
        ("compact:aux=2%,last=2%", "compact:2%", 0.02, 0.02),
    ],
)
def test_a_spelling_gives_each_field_its_error(text, spelled, aux, last):
    codec = Codec.parse(text)
    assert str(codec) == spelled and Codec.parse(spelled) == codec
    assert codec.error_of("aux_hidden") == codec.error_of("aux_hidden.3") == aux
    assert codec.error_of("last_hidden") == codec.error_of("last_hidden_prenorm") == last


def test_the_preset_is_recorded_as_its_errors():
    assert str(Codec.parse("compact:draft")) == f"compact:{DRAFT_ERRORS}"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("30%", "or compact:aux=15%,last=5%"),
        ("drafts", "not 'drafts'.*give compact:draft"),
        ("aux=0.5", "Write it like compact:aux=2%. An error over 10% needs the % sign"),
        ("aux=101%", "to 100%"),
        ("aux=nan%", "not 'nan%'"),
        ("aux=", "not ''"),
        ("last=30%", "to 10%"),
        ("aux=30%,aux=20%", "twice"),
        ("aux=30%,", "no setting ''"),
        ("last=5%,unsupervised=14%", "at least three times last"),
        ("prenorm=2%", "last= for both"),
    ],
)
def test_a_bad_spelling_is_refused(setting, message):
    with pytest.raises(UsageError, match=message):
        Codec.parse(f"compact:{setting}")
