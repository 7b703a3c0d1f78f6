# Réseau
version: 1
meshes:
  - axes: {tp: 2, dp: 2}
    ranks: [3, 2, 1, 0]
groups:
  - [0, 4]
  - {label: "démo €", ranks: [4, 1], host_only: yes}
