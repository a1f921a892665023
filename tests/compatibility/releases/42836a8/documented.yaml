# What the README, docs/ and notebooks of release 42836a8 told users to rely on. Never remove or change an entry.

# Functions and constructors: how many arguments come by position, and those that come by name. With `sections`, the
# spec's top-level keys are keyword arguments too.
calls:
  train: {positional: 1, keywords: [overrides, overwrite], sections: true}
  start: {positional: 1, keywords: [cluster, overrides, overwrite], sections: true}
  loader: {positional: 1, keywords: [overrides], sections: true}
  plan: {positional: 1, keywords: [cluster, dimensions, overrides], sections: true}
  partition: {positional: 1, keywords: [output, overrides, overwrite], sections: true}
  sample: {positional: 1, keywords: [seeds, num_neighbors], sections: true}
  predict: {positional: 1, keywords: [output, graph, seeds, pairs, top_k, embeddings, overrides, overwrite], sections: true}
  load_run: {positional: 1, keywords: [model]}
  report: {positional: 2, keywords: [output]}
  launch: {positional: 1, keywords: [memory_per_node, then, wait_timeout_s, start_timeout_s, rendezvous_timeout_s]}
  ActorSpec: {positional: 0, keywords: [cls, args, kwargs, peak, steady, start_s, options]}
  ActorGroup.replace: {positional: 2, keywords: []}  # Methods count self.
  Running.watch: {positional: 1, keywords: [timeout_s]}
  Running.wait: {positional: 1, keywords: [timeout_s]}
  Loader.batches: {positional: 2, keywords: [epoch]}

public: [ActorGroup, ActorSpec, InputError, JobSpec, Loader, Plan, Report, Run, RunError, Running, launch, load_run,
         loader, partition, plan, predict, report, sample, start, train]

members:
  ActorGroup: [actors, replace, close, __enter__, __exit__]
  Loader: [in_channels, classes, batches, close, __enter__, __exit__]
  Plan: [fits, problem, nodes]
  Report: [bottleneck, path, _repr_html_]
  Run: [metrics, model, decoder, predictions, path, result, _repr_html_]
  RunError: [resumable]
  Running: [status, watch, wait, stop, name, log, path]
  predictions: [to_pandas, to_arrow, classes, embeddings, path]
  store: [path, cut, balance]
  batch: [x, edge_index, batch_size, seed_id, n_id, y]
  sample of nodes: [node_id, batch_size, x, edge_index, y, train_mask, val_mask, test_mask]
  sample of edges: [edge_index, edge_attr, edge_weight, edge_time, edge_label_index, edge_label, edge_label_split]

commands:
  - init
  - init job.yaml --nodes pages.csv --edges links.csv --label page_type
  - run job.yaml
  - run job.yaml training.epochs=3 training.num_neighbors=[25,10] --overwrite
  - plan job.yaml resources.trainers=2 resources.memory_per_node=2GB
  - plan --cluster memory=32GB,cpus=0 --cluster count=2,memory=256GB --dimensions nodes=111M model.layers=3
  - partition job.yaml --output store
  - partition job.yaml --output store graph.partitions=4 --overwrite
  - predict run --output scores
  - predict run --output scores --graph job.yaml --seeds u1,u2 --top-k 10 --embeddings task.predict=test --overwrite
  - predict run --output scores --pairs pairs.csv
  - report run
  - report run other --output report.html
  - submit job.yaml
  - submit job.yaml output=s3://bucket/runs/first --cluster http://127.0.0.1:8265
  - schema

# This one is run, since the keys inside its options are read only then.
plan: >-
  plan --cluster memory=32GB,cpus=0,labels.market=on-demand --cluster count=2,memory=256GB,cpus=32,gpus=4,device_memory=24GB
  --dimensions nodes=111M,edges=1.6B,features=128,classes=172 model.layers=3 training.batch_size=8192

# The keys of the spec, in groups. Each group's `job` holds what its keys need beside them, over {graph: {edges: e.csv}}
# if it has no graph. Each key is under every one of `in`. It takes each of its `values`, and `default` where the docs
# give one that a loaded spec shows. The defaults that follow from the data or from other keys are under `small run`.
spec:
  - keys:
      name: {values: [pages]}
      seed: {default: 0, values: [7]}
      output: {values: [/data/runs/pages, "s3://bucket/runs/pages", "gs://bucket/runs/pages"]}
      tensorboard: {default: null, values: [boards]}
      version: {default: 1}
      task: {values: [link_prediction]}
      model: {values: [gat]}
  - in: [checkpoints]
    keys:
      every_s: {default: 60, values: [5]}
      every_steps: {default: null, values: [100]}
      keep: {default: 2, values: [1]}

  - in: [graph]
    job: {graph: {}}
    keys:
      edges: {values: [links.csv]}
      edge_types: {values: [{follows: {path: follows.csv}}]}
      arrays: {values: [arrays, graph.npz]}
      ogb: {values: [ogbn_products]}
      store: {values: [store, "s3://bucket/store"]}
      pyg: {values: [{dataset: Planetoid, args: {root: data, name: Cora}, transforms: [NormalizeFeatures, {Constant: {value: 2}}]}]}
  - in: [graph]
    keys:
      undirected: {default: false, values: [true]}
      split: {values: [fold]}
      feature_dtype: {default: fp32, values: [fp16, bf16]}
      partitioner: {default: mincut, values: [hash]}
      partitions: {default: auto, values: [2, 4096]}
      cache_dir: {values: [stores, "s3://bucket/stores"]}
  - in: [graph]
    job: {training: {init_from: monday}}
    keys:
      keep_partitions: {default: false, values: [true]}
  - in: [graph.split]
    keys:
      train: {values: [0.6]}
      val: {values: [0.2]}
      test: {values: [0.2]}
      val_from: {values: ["2024-01-01", 100]}
      test_from: {values: ["2024-02-01", 200]}
      column: {values: [fold]}
  - in: [graph.split]
    job: {graph: {edges: e.csv, split: {val: 0.2}}}
    keys:
      seed: {default: 0, values: [3]}
      by: {values: [random, time]}
  - in: [graph.synthetic]
    job: {graph: {synthetic: {}}}
    keys:
      nodes: {default: 20000, values: [5000]}
      degree: {default: 48, values: [20]}
      features: {default: 100, values: [32]}
      classes: {default: 47, values: [8]}
      communities: {values: [50]}
      mixing: {default: 0.15, values: [0.3]}
      signal: {default: 0.12, values: [0.3]}
      seed: {default: 0, values: [1]}

  - in: [graph.nodes, graph.edges, graph.nodes.features.0, task.labels, graph.split.table]
    job: &tables
      graph: {nodes: {path: n.csv, features: [{path: f.csv}]}, edges: {path: e.csv}}
    with:
      task.labels: {task.labels.path: l.csv}
      graph.split.table: {graph.split.table.path: s.csv, graph.split.column: fold}
    keys: &files
      path: {values: [a.csv, "day=*/part-*.csv", [a.csv, b.csv], "s3://bucket/a", "gs://bucket/a"]}
      format: {default: auto, values: [uint32]}
      header: {values: [true, false]}
      delimiter: {default: auto, values: [",", "\t", ";", "|", blanks, ":"]}
      comment: {default: null, values: ["#"]}
      charset: {values: [cp1252]}
      decimal: {default: auto, values: [",", "."]}
  - in: [task.negatives.hard]
    job: &hard {task: {name: link_prediction, negatives: {hard: {path: h.csv}}}}
    keys: *files
  - in: [task.negatives.hard]
    job: *hard
    keys: &ends
      source: {default: source, values: [id_1]}
      target: {default: target, values: [id_2]}
      unknown_ids: {default: error, values: [drop]}
  - in: [graph.edges]
    job: *tables
    keys: *ends
  - in: [task.labels, graph.split.table]
    job: *tables
    with:
      task.labels: {task.labels.path: l.csv}
      graph.split.table: {graph.split.table.path: s.csv, graph.split.column: fold}
    keys:
      id: {default: id, values: [account]}
      unknown_ids: {default: error, values: [drop]}
  - in: [graph.nodes, graph.edges, task.labels]
    job: *tables
    with:
      task.labels: {task.labels.path: l.csv}
    keys:
      label: {values: [kind, [spam, fraud], 1]}
      unlabelled: {default: [], values: [[-1, unknown]]}
      label_separator: {values: ["|"]}
      time: {values: [timestamp]}
  - in: [graph.nodes]
    job: *tables
    keys:
      id: {default: id, values: [movieId]}
      duplicates: {default: error, values: [first, last]}
  - in: [graph.nodes, graph.edges]
    job: *tables
    keys:
      features: {values: [age, "1..", [age, a..z], {column: genres, separator: "|"}]}
  - in: [graph.nodes, graph.edges, graph.nodes.features.0, graph.nodes.features.1]
    job: &features
      graph: {nodes: {path: n.csv, features: [{column: zip}, {path: f.csv}, {path: f.json}]}, edges: {path: e.csv}}
    keys:
      scale: {values: [none, standard, minmax, log]}
      missing: {values: [error, mean, 0, -1.5]}
  - in: [graph.nodes.features.0, graph.nodes.features.1]
    job: *features
    keys:
      encoding: {values: [category, number, date]}
  - in: [graph.nodes.features.1]
    job: *features
    keys:
      id: {values: [account]}
      columns: {values: [[age, income]]}
  - in: [graph.nodes.features.2]
    job: *features
    keys:
      encoding: {default: auto, values: [indices, values]}
      width: {values: [100]}
  - in: [graph.edge_types.rates]
    job:
      graph:
        node_types: {user: {}, movie: {path: movies.csv}}
        edge_types: {rates: {path: ratings.csv, source_type: user, target_type: movie}}
    keys:
      source_type: {values: [movie]}
      target_type: {values: [user]}
      relation: {values: [kind]}
      reverse: {values: [true]}
      weight: {values: [amount]}

  - in: [task]
    keys:
      name:
        default: node_classification
        values: [node_regression, edge_classification, edge_regression, link_prediction]
      target: {values: [movie, user__rates__movie]}
      metric: {values: [accuracy, macro_f1, micro_f1, roc_auc, average_precision, ["my.code:lift", roc_auc]]}
      loss: {values: ["my.code:focal"]}
      class_weights: {values: [balanced, {fraud: 20}]}
      balance: {default: false, values: [true]}
      predict: {default: [all], values: [all, train, val, test, [val, test]]}
      inference: {default: layerwise, values: [sampled]}
  - in: [task]
    job: {task: {metric: "my.code:lift"}}
    keys:
      minimize: {default: false, values: [true]}
  - in: [task]
    job: {task: {name: node_regression}}
    keys:
      transform: {values: [log, log1p]}
      metric: {values: [rmse, mae, r2]}
  - in: [task]
    job: {task: {name: link_prediction}}
    keys:
      negatives: {values: [4]}
      negatives.uniform: {default: 1, values: [5]}
      negatives.in_shard: {default: false, values: [true]}
      negatives.hard_per_edge: {default: 1, values: [2]}
      decoder: {default: dot, values: [distmult]}
      loss: {values: [bce, softmax]}
      metric: {values: [mrr, recall@10]}
      ranking: {default: true, values: [false]}
      k: {default: [10], values: [20, [10, 100]]}
      predict: {values: [embeddings, [test, embeddings]]}

  - in: [model]
    keys:
      name: {default: sage, values: [gcn, gat, gin, rgcn]}
      hidden: {default: 128, values: [256]}
      layers: {values: [3]}
      dropout: {default: 0.5, values: [0]}
      embeddings: {values: [0, 8, {user: 32, movie: 16}]}
      import: {values: ["my.models:Net"]}
  - in: [model]
    job: {model: {name: gat}}
    keys:
      heads: {default: 1, values: [4]}
  - in: [model]
    job: {model: {name: rgcn}}
    keys:
      bases: {values: [4]}
  - in: [model]
    job: {model: {import: "my.models:Net"}}
    keys:
      args: {values: [{num_layers: 3}]}

  - in: [training]
    keys:
      mode: {default: sampled, values: [full_graph]}
      remote_neighbors: {default: hybrid, values: [cache, communicate]}
      epochs: {default: 10, values: [3]}
      batch_size: {default: 1024, values: [512]}
      num_neighbors: {values: [[15, 10, 5], [-1, -1], {default: [15, 10], rev_rates: [30, 5]}]}
      eval_num_neighbors: {values: [[-1, -1]]}
      sampling: {default: auto, values: [uniform, weighted, recent]}
      shards: {default: auto, values: [4]}
      lr: {default: 0.003, values: [0.01]}
      embedding_lr: {values: [0.1]}
      weight_decay: {default: 0, values: [0.0005]}
      init_from: {default: null, values: [monday, "s3://bucket/runs/monday"]}
      patience: {default: null, values: [3]}
      precision: {default: fp32, values: [bf16]}

  - in: [resources]
    keys:
      trainers: {values: [2, {min: 2, max: 8}]}
      device: {default: auto, values: [cpu, cuda]}
      memory_per_node: {values: [8GB, 10240MB, 8000000000, 50%]}
      device_memory: {values: [4GB, 50%]}
      feature_cache: {default: auto, values: [0, 1GB]}
      samplers: {default: auto, values: [2]}
      prefetch: {default: auto, values: [4]}
      placement.partitions: {values: [{market: "!spot"}]}
      placement.samplers: {values: [{market: "in(a, b)"}, {market: "!in(a, b)"}]}
      placement.trainers: {values: [{ray.io/accelerator-type: A100}]}
      local_dir: {values: [/scratch]}
      wait_timeout_s: {default: 600, values: [30]}
      start_timeout_s: {default: 1800, values: [30]}
      rendezvous_timeout_s: {default: 60, values: [30]}
      step_timeout_s: {default: 600, values: [30]}
      heartbeat_timeout_s: {default: 10, values: [30]}
      max_failures: {default: 5, values: [0]}

# What a job on tables with no features writes, if it leaves all else to the defaults and is then run for another epoch.
small run:
  files: [spec.yaml, events.jsonl, result.json, report.html, predictions/*.parquet, checkpoints/*-step-*/checkpoint.json,
          checkpoints/*-step-*/trainer.safetensors, checkpoints/*-step-*/learned-0-0.npy, model/model.safetensors,
          model/model.json, model/embeddings/*/*.parquet]
  defaults:
    model.layers: 2
    training.num_neighbors: [15, 10]
    training.eval_num_neighbors: [15, 10]
  split: {train: 0.6, val: 0.2, test: 0.2}
  embeddings: 64
  columns: [id, prediction, split, score, scores]
  result.json: [status, graph.nodes, graph.edges, graph.partitions, graph.store, best_epoch,
                metrics.val.loss, metrics.val.accuracy, metrics.val.macro_f1, metrics.val.roc_auc,
                metrics.val.average_precision, metrics.test.loss, metrics.test.accuracy,
                epochs.0.epoch, epochs.0.loss, epochs.0.train_s, epochs.0.compute_s, epochs.0.val_s, epochs.0.val,
                epochs.0.remote_bytes, memory.0.budget, memory.0.planned_peak, memory.0.measured_peak, wall_s, identity]
  model.json: [import, args, folders, task, decoder, classes, graph, wiring, num_neighbors]
  checkpoint.json: [format, version, step, files, checksum, history]
  manifest.json: [format, version, fingerprint, node_types, edge_types, targets, notes, files]
  events:  # Each has `time` too.
    run_started: []
    note: [text]
    planned: [run, shards, nodes.0.id]
    actor_ready: [role, name, node, pid, gpus, started, start_s, peak_bytes, settled_bytes]
    training_started: [epochs, steps]
    step: [step, epoch, loss, trainers]
    epoch: [epoch, loss, train_s, compute_s, val_s, val, remote_bytes]
    timing: [steps, step, seeds, wall_s, ranks.0.name, ranks.0.node, ranks.0.seconds.forward, ranks.0.seconds.backward,
             ranks.0.seconds.optimiser, ranks.0.background, ranks.0.counts, traffic, warm_up, device]
    memory: [nodes]
    trained: [step]
    chunks: [during, trainers.0.chunks, trainers.0.chunk_bytes, trainers.0.halvings, trainers.0.disk_bytes]
    predicting: [step, steps]
    checkpoint: [step, name]
    resumed: [step]
    run_ended: [status]

_SUCCESS: [format, version, run, store, rows, inference]
