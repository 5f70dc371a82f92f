// Reads one line of token ids for each text, and prints one line of logits for each.
//
//   classify MODEL_FOLDER/model.pt PAD_TOKEN_ID < ids.txt

#include <torch/script.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

using Row = std::vector<int64_t>;

constexpr size_t kBatchSize = 4;

std::vector<Row> read_batch(std::istream& input) {
  std::vector<Row> rows;
  for (std::string line; rows.size() < kBatchSize && std::getline(input, line);) {
    std::istringstream numbers(line);
    rows.emplace_back(std::istream_iterator<int64_t>(numbers), std::istream_iterator<int64_t>());
    if (rows.back().empty() || !numbers.eof()) {
      throw std::invalid_argument("expected a line of token ids, got '" + line + "'");
    }
  }
  return rows;
}

torch::Tensor logits_of(torch::jit::Module& model, const std::vector<Row>& rows, int64_t pad_token_id) {
  int64_t longest = 0;
  for (const Row& row : rows) longest = std::max<int64_t>(longest, row.size());

  auto input_ids = torch::full({static_cast<int64_t>(rows.size()), longest}, pad_token_id, torch::kInt64);
  auto attention_mask = torch::zeros_like(input_ids);
  for (size_t index = 0; index < rows.size(); ++index) {
    const int64_t length = rows[index].size();
    input_ids[index].narrow(0, 0, length).copy_(torch::tensor(rows[index]));
    attention_mask[index].narrow(0, 0, length).fill_(1);
  }
  return model.forward({input_ids, attention_mask}).toTensor();
}

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: classify MODEL_FOLDER/model.pt PAD_TOKEN_ID < ids.txt\n";
    return 2;
  }
  try {
    c10::InferenceMode no_gradients;
    torch::jit::Module model = torch::jit::load(argv[1], torch::kCPU);
    const int64_t pad_token_id = std::stoll(argv[2]);
    std::cout << std::setprecision(8);
    for (auto rows = read_batch(std::cin); !rows.empty(); rows = read_batch(std::cin)) {
      for (const torch::Tensor& logits : logits_of(model, rows, pad_token_id).unbind()) {
        for (int64_t label = 0; label < logits.size(0); ++label) {
          std::cout << (label ? " " : "") << logits[label].item<float>();
        }
        std::cout << '\n';
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "classify: " << error.what() << '\n';
    return 1;
  }
}
