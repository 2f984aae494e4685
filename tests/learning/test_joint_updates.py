from contextlib import ExitStack

import pytest

from tests.toys import start_python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_three_learners_update_as_one_does_on_the_joined_batch(device, tmp_path):
    with ExitStack() as stack:
        ranks = []
        for rank in range(3):
            arguments = ("-m", "tests.learning.ranks", rank, tmp_path, device)
            ranks.append(stack.enter_context(start_python(tmp_path, *arguments)))
            stack.callback(ranks[-1].kill)
        errors = "".join(rank.communicate()[1] for rank in ranks)
        assert [rank.returncode for rank in ranks] == [0, 0, 0], errors
