from raygnn.runtime.ray.tuning.files import shared_folder


def test_a_nodes_copy_is_one_folder_that_ends_with_its_last_user(tmp_path):
    found = []

    def fill(folder):
        found.append(folder.names())
        folder.write("store", b"graph")

    with shared_folder(tmp_path, "search", fill) as first:
        with shared_folder(tmp_path, "search", fill) as second:
            assert (second, found) == (first, [[], ["store"]])
        assert (first / "store").read_bytes() == b"graph"
    assert list(tmp_path.iterdir()) == []
