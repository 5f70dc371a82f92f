// Reads one line of token ids for each text, and prints one line of logits for each.
// A "|" stands between the windows of a long text, whose logits are averaged by their numbers of tokens.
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

// The windows of a few texts, and how many of them each text has.
struct Texts {
  std::vector<Row> windows;
  std::vector<int64_t> counts;
};

Texts read_texts(std::istream& input) {
  Texts texts;
  for (std::string line; texts.windows.size() < kBatchSize && std::getline(input, line);) {
    std::istringstream parts(line + '|');
    texts.counts.push_back(0);
    for (std::string part; std::getline(parts, part, '|'); ++texts.counts.back()) {
      std::istringstream numbers(part);
      texts.windows.emplace_back(std::istream_iterator<int64_t>(numbers), std::istream_iterator<int64_t>());
      if (texts.windows.back().empty() || !numbers.eof()) {
        throw std::invalid_argument("expected a line of token ids, got '" + line + "'");
      }
    }
  }
  return texts;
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

std::vector<torch::Tensor> logits_of_each(torch::jit::Module& model, const Texts& texts, int64_t pad_token_id) {
  std::vector<torch::Tensor> batches, means;
  for (auto first = texts.windows.begin(); first != texts.windows.end();) {
    const auto end = first + std::min<size_t>(kBatchSize, texts.windows.end() - first);
    batches.push_back(logits_of(model, {first, end}, pad_token_id));
    first = end;
  }
  std::vector<float> tokens;
  for (const Row& window : texts.windows) tokens.push_back(window.size());
  const auto logits = torch::cat(batches).split_with_sizes(texts.counts);
  const auto weights = torch::tensor(tokens).split_with_sizes(texts.counts);
  for (size_t text = 0; text < logits.size(); ++text) {
    means.push_back((weights[text] / weights[text].sum()).matmul(logits[text]));
  }
  return means;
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
    for (auto texts = read_texts(std::cin); !texts.counts.empty(); texts = read_texts(std::cin)) {
      for (const torch::Tensor& logits : logits_of_each(model, texts, pad_token_id)) {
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
