"""Suggest what the user meant by a key that the job spec does not have."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from raygnn.spec.errors import listing, suggest
from raygnn.spec.fields import Section

# The names that PyG, DGL, GraphStorm, pandas and Lightning give to our keys. None of them is accepted.
_OTHER_NAMES = {
    "lr": "learning_rate learn_rate base_lr",
    "embedding_lr": "sparse_optimizer_lr sparse_lr emb_lr",
    "weight_decay": "wd wd_l2norm l2 l2_reg",
    "optimizer": "optimiser optim opt optimizer_name",
    "lr_schedule": "scheduler schedule lr_scheduler lr_scheduler_type lr_decay",
    "warmup_steps": "warmup warm_up warmup_epochs warmup_ratio num_warmup_steps",
    "clip_grad_norm": "max_grad_norm grad_clip gradient_clip_val clip_norm clip_grad gradient_clipping",
    "factor": "gamma end_factor",
    "epochs": "num_epochs n_epochs max_epochs num_epoch n_epoch t_max step_size",
    "batch_size": "bs batch train_batch_size",
    "num_neighbors": "fanout fanouts fan_out fan_outs neighbors neighbours num_neighbours sizes num_samples",
    "eval_num_neighbors": "eval_fanout eval_fanouts",
    "patience": "early_stopping early_stop use_early_stop early_stop_rounds early_stopping_rounds",
    "sampling": "sampler temporal_strategy",
    "precision": "amp mixed_precision",
    "init_from": "restore_model_path pretrained warm_start",
    "layers": "num_layers n_layers nlayers num_gnn_layers depth hops num_hops",
    "hidden": "hidden_channels hidden_size hidden_dim hidden_feats hidden_units num_hidden n_hidden nhid h_feats dim",
    "heads": "num_heads n_heads nheads attention_heads",
    "bases": "num_bases n_bases",
    "dropout": "dropout_rate drop_rate feat_drop",
    "embeddings": "embedding_dim embedding_size emb_dim embed_size",
    "name": "type model_encoder_type model_type task_type arch architecture conv",
    "import": "class module _target_",
    "args": "kwargs params",
    "seed": "random_seed random_state manual_seed",
    "graph": "data dataset",
    "training": "train trainer optim hyperparam",
    "model": "gnn encoder",
    "output": "output_dir out_dir save_dir save_model_path log_dir",
    "trainers": "num_trainers world_size gpus num_gpus devices",
    "samplers": "num_workers num_samplers",
    "prefetch": "prefetch_factor",
    "device": "accelerator",
    "partitions": "num_parts num_partitions",
    "undirected": "to_undirected bidirected bidirectional symmetric",
    "reverse": "add_reverse_edges reverse_edges",
    "split": "split_pct",
    "val": "valid validation num_val val_ratio val_size",
    "test": "num_test test_ratio test_size",
    "train": "training num_train train_ratio train_size",
    "metric": "eval_metric eval_metrics",
    "loss": "criterion loss_fn loss_func",
    "negatives": "num_negative_edges neg_sampling_ratio neg_sampling num_negatives",
    "decoder": "lp_decoder_type",
    "class_weights": "imbalance_class_weights pos_weight",
    "positive": "pos_label",
    "target": "target_ntype target_etype train_etype dst dest destination to dst_col dest_id_col",
    "source": "src from src_col source_id_col",
    "source_type": "src_type",
    "target_type": "dst_type",
    "relation": "etype edge_type",
    "path": "file files filename",
    "id": "node_id id_col node_id_col index_col",
    "label": "y label_col label_field label_column",
    "features": "x feat feats feature_col node_feat_name edge_attr",
    "weight": "edge_weight",
    "time": "timestamp time_attr edge_time",
    "scale": "normalize normalise standardize standardise scaler",
    "missing": "fillna impute",
    "delimiter": "sep",
    "charset": "encoding",
    "date_order": "dayfirst date_format",
    "decimal": "thousands",
}
_FROM_THE_DATA = ("in_channels", "out_channels", "in_feats", "num_classes", "num_features", "input_dim", "output_dim")


def advice(root: type[Section], keys: Sequence[str]) -> str:
    """Return a sentence of advice on an unknown key. `keys` is its path from the section `root`."""
    word, section = keys[-1].lower().replace("-", "_"), root
    for key in keys[:-1]:  # Type names and list indices match no key, and so are skipped.
        section = next((inner for name, inner, _ in _inner(section) if name == key), section)
    own = _keys(section)
    if word.partition(".")[0] in own and "." in word:
        return f"Only an override has dots. Write it inside {word.partition('.')[0]!r}."
    meant = [word, *(key for key, names in _OTHER_NAMES.items() if word in names.split())]
    if found := [key for key in meant if key in own]:
        return f"Did you mean {found[0]!r}?"
    if word in _FROM_THE_DATA:
        return "raygnn takes it from the data. Remove it."
    is_typo = bool(difflib.get_close_matches(word, own, cutoff=0.85))
    places = [path for path in _paths(root) if path.rpartition(".")[2] in meant]
    if places and not is_typo:
        depth = min(path.count(".") for path in places if path != "name" or len(places) == 1)
        nearest = [repr(path) for path in places if path.count(".") == depth]
        return f"Did you mean {listing(nearest, 3).replace(', ', ' or ')}?"
    return suggest(word, own)


def _keys(section: type[Section]) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()]


def _inner(section: type[Section]) -> Iterator[tuple[str, type[Section], bool]]:
    """Yield each key that holds nested sections, with their class and whether it holds a list or dict of them."""

    def held(annotation: Any, several: bool) -> Iterator[tuple[type[Section], bool]]:
        if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section):
            yield annotation, several
        for each in get_args(annotation):
            yield from held(each, several or get_origin(annotation) in (list, dict))

    for name, field in section.model_fields.items():
        yield from ((name, *each) for each in held(field.annotation, False))


def _paths(section: type[Section]) -> list[str]:
    """Return the dotted path of every key under `section`, apart from those inside lists and dicts of sections."""
    inner = [(name, each) for name, each, several in _inner(section) if not several]
    return _keys(section) + [f"{name}.{path}" for name, each in inner for path in _paths(each)]
