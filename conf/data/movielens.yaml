defaults:
  - table
  - _self_

sample: movielens
label_column: rating
positive_from: 4
sparse_columns: [userId, movieId, genres]
dense_columns: [year, timestamp]
