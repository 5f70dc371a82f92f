"""Serves a run's model/ folder on this machine: POST {"text": ...} to /predict."""

import argparse

from litserve import LitAPI, LitServer
from pydantic import BaseModel, field_validator

from lightning_finetune import Predictor


class Question(BaseModel):
    """Checked before it joins a batch, where one bad text would fail all the others."""

    text: str

    @field_validator("text")
    @classmethod
    def is_not_blank(cls, text):
        if not text.strip():
            raise ValueError("the text is blank")
        return text


class Model(LitAPI):
    def __init__(self, folder):
        super().__init__(max_batch_size=32, batch_timeout=0.01)
        self.folder = folder

    def setup(self, device):
        self.predictor = Predictor(self.folder)

    def decode_request(self, request: Question):
        return request.text

    def predict(self, texts):
        print(f"A batch of {len(texts)}", flush=True)
        return self.predictor.predict(texts)

    def encode_response(self, answer):
        return {"label": answer.label, "confidence": answer.confidence}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    # By default, LitServe listens on every address, writes a client.py, and has a page that loads outside scripts.
    server = LitServer(Model(options.folder), accelerator="cpu", max_payload_size=100_000, disable_openapi_url=True)
    server.run(host="127.0.0.1", port=options.port, generate_client_file=False)
