_target_: lightning_finetune.data.text.TextData
# With no path, the Amazon fine-food reviews.
path: null
validation_path: null
test_path: null
task: null
text_column: null
label_column: null
tag_names: null
encoding: null
max_rows: null
validation_fraction: 0.1
test_fraction: 0.1
split_seed: null
class_weights: auto
batch_size: 32
max_length: null
tokenizer: ${oc.select:model.name,null}
