import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpi
from mpi.errors import InputError
from mpi.gdino.prompt import tokenize

TOKENIZER = mpi.load("nano").tokenizer


def spelled(classes):
    ids, _, _, class_tokens = tokenize(TOKENIZER, classes)
    return [TOKENIZER.decode(ids[row > 0]).replace(" ", "") for row in class_tokens]


def test_odd_names_keep_their_own_tokens():
    names = {
        "t-shirt": "t-shirt",
        "warning_cone": "warningcone",
        "st. bernard": "st.bernard",
        "bat (animal)": "bat",
        "(old) sign (red)": "sign",
        "Café": "cafe",
        "truck": "truck",
        "dump truck": "dumptruck",
        "what?": "what?",
        "[SEP]": "[sep]",
    }
    assert spelled(list(names)) == list(names.values())


def test_brackets_stay_where_they_tell_classes_apart():
    assert spelled(["bat (animal)", "bat (sport)", "car (red)", "(other)"]) == [
        "bat(animal)",
        "bat(sport)",
        "car",
        "(other)",
    ]


def test_an_unknown_script_keeps_classes_apart():
    assert len(set(spelled(["车", "人", "🚗"]))) == 3


@given(st.lists(st.text("abcxyz-.", min_size=1, max_size=8), min_size=1, max_size=20, unique=True))
def test_every_class_owns_exactly_its_spelling(classes):
    assert spelled(classes) == classes


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["Car", "bus", "car"], "'Car' and 'car'"),
        (["a_b", "a b"], "'a_b' and 'a b'"),
        (["car", ""], "class ''"),
        ([], "list of names"),
    ],
)
def test_unusable_names_are_refused(nano, classes, message):
    with pytest.raises(InputError, match=message):
        nano.prompt(classes)


def test_256_tokens_fit_and_257_do_not():
    classes = [a + b for a in "abcdefghijkl" for b in "abcdefg"]  # 84 of 3 tokens each
    assert len(tokenize(TOKENIZER, [*classes, "z"])[0]) == 256
    with pytest.raises(InputError, match="256 tokens before 'zz' ends"):
        tokenize(TOKENIZER, [*classes, "zz"])
