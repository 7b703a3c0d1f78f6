# rankgroups plan examples/layout.yaml
version: 1
meshes:
  - axes: {dp: 2, tp: 2}
    ranks: [0, 1, 2, 3]
groups:
  - [0, 4]
  - {label: log, ranks: [0, 1, 2, 3, 4], host_only: true}
