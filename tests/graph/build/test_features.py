import numpy as np
import pytest
import torch

from raygnn import InputError
from raygnn.graph.format.manifest import node_file
from raygnn.spec.loading.loader import load_spec
from tests.support.graphs import make_store, untidy_graph


@pytest.mark.parametrize(("key", "name", "saved"), [("fp16", "float16", np.float16), ("bf16", "bfloat16", np.uint16)])
def test_half_features_are_rounded_as_by_torch(tmp_path, key, name, saved):
    graph = untidy_graph()
    graph["x"][0] = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-11, 1 + 3 * 2**-11, 65519, 1e-40]  # ties, and both ends
    store, plain = make_store(tmp_path, graph, 2, feature_dtype=key), make_store(tmp_path, graph, 2)
    x = np.concatenate([np.load(store.path / node_file(p, 0, "x")) for p in store.parts])[store.global_id()]
    assert (x.dtype, store.manifest.node_types[0].features.dtype) == (saved, name)
    assert x.tobytes() == torch.as_tensor(graph["x"]).to(getattr(torch, name)).view(torch.int16).numpy().tobytes()
    assert (store.manifest.dimensions.row_bytes, plain.manifest.dimensions.row_bytes) == (12, 24)
    assert store.manifest.fingerprint != plain.manifest.fingerprint


@pytest.mark.parametrize(("key", "value", "remedy"), [("fp16", -65520, "bf16 or fp32"), ("bf16", 3.4e38, "fp32")])
def test_a_value_that_would_become_infinite_is_refused(tmp_path, key, value, remedy):
    graph = untidy_graph()
    graph["x"][7, 2] = value
    with pytest.raises(InputError, match=rf"x\[7, 2\] is .* too large for {key}.* graph.feature_dtype to {remedy}"):
        make_store(tmp_path, graph, feature_dtype=key)


def test_sparse_features_stay_in_float32(tmp_path):
    graph = untidy_graph(sparse=True)
    graph["x"][7, 2] = 1e6
    store = make_store(tmp_path, graph, feature_dtype="fp16")
    assert (store.x() == graph["x"]).all()
    assert any("stay in fp32" in note for note in store.manifest.notes)


def test_feature_dtype_of_an_existing_store_is_fixed(tmp_path):
    with pytest.raises(InputError, match=r"graph\.feature_dtype.*was fixed when the store was written"):
        load_spec({"graph": {"store": tmp_path, "feature_dtype": "bf16"}})
