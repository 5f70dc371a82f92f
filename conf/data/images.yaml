_target_: lightning_finetune.data.image.ImageData
# Class folders, a zip file of them, or a table of paths.
path: null
validation_path: null
test_path: null
task: null
image_column: null
label_column: null
unlabelled: null
blank_is_no: null
encoding: null
max_rows: null
validation_fraction: null
test_fraction: null
split: null
time_column: null
split_seed: null
class_weights: auto
batch_size: 32
# Only for a backbone that trains. A flip is left out, since it can change a label.
augment: [crop]
