sizes: &sizes {tp_size: 2, sp_size: 4}
node_groups:
  - {<<: *sizes, sp_size: 2, node_names: [no], ranks: [00, 01, 02, 03]}
---
