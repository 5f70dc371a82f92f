from itertools import combinations

import torch

from lightning_finetune.models.deepfm import DeepFM


def test_the_logit_is_the_sum_of_the_three_parts():
    model = DeepFM([3, 4, 5], dense_columns=2, embedding_size=6, hidden_sizes=[8], dropout=0.0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    dense = torch.tensor([0.5, -1.0])
    rows = [2, 3 + 0, 7 + 4]

    vectors = model.embeddings.weight[rows]
    linear = model.linear_sparse.weight[rows].sum() + model.linear_dense.weight[0] @ dense
    pairs = sum(first @ second for first, second in combinations(vectors, 2))
    deep = model.network(torch.cat([*vectors, dense]))[0]

    probability = model(torch.tensor([[2, 0, 4]]), dense[None]).log_softmax(dim=1)[0, 1]
    torch.testing.assert_close(probability, torch.nn.functional.logsigmoid(linear + pairs + deep))
