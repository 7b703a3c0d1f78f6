# An M* deployment: one 2x2 instance, and a worker without parallelism.
model: demo
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    tp_size: 2
    sp_size: 2
  - node_names: [vae]
    ranks: [4]
