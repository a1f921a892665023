from raygnn.runtime.ray.tuning.files import remove_leftovers
from raygnn.storage.atomic import DRAFT, draft_in


def test_a_killed_trials_copy_is_removed_and_nothing_else(tmp_path):
    (tmp_path / "mine").touch()
    with draft_in(tmp_path) as in_use:
        (in_use / "run").touch()
        (tmp_path / f"{DRAFT}-search" / "files").mkdir(parents=True)
        remove_leftovers(str(tmp_path), "search")
        assert set(tmp_path.iterdir()) == {tmp_path / "mine", in_use}
