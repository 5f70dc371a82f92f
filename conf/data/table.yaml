_target_: lightning_finetune.data.table.TableData
path: null
validation_path: null
test_path: null
task: null
# With no columns, the file must have the layout of a Criteo click log.
label_column: null
sparse_columns: null
dense_columns: null
positive_from: null
min_count: 2
encoding: null
max_rows: null
validation_fraction: 0.1
test_fraction: 0.1
split_seed: null
class_weights: none
batch_size: 256
