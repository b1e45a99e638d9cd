"""Turns text and chats into tokens and back: by a model's own tokenizer, or as bytes."""


def chatml(messages, opens_answer):
    turns = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    return "".join(turns) + "<|im_start|>assistant\n" * opens_answer


class Bytes:
    """The tokenizer of a tiny model."""

    end_of_text = None
    render = staticmethod(chatml)

    def encode(self, text):
        return list(text.encode())

    def with_spans(self, text):
        """The tokens of a rendered chat, and the characters that each stands for."""
        spans = [(i, i + 1) for i, character in enumerate(text) for _ in character.encode()]
        return self.encode(text), spans

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


class Pretrained:
    """The tokenizer of a hub name or a folder. Without a template of its own, chats are ChatML."""

    def __init__(self, model):
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self.end_of_text = self._tokenizer.eos_token_id

    def render(self, messages, opens_answer):
        from jinja2 import TemplateError

        if not self._tokenizer.chat_template:
            return chatml(messages, opens_answer)
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opens_answer
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses it: {error}") from None

    def encode(self, text):
        return self._tokenizer.encode(text, verbose=False)

    def with_spans(self, text):
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self._tokenizer(text, **options)
        return found.input_ids, found.offset_mapping

    def decode(self, ids):
        return self._tokenizer.decode(ids)

    def save(self, folder):
        self._tokenizer.save_pretrained(folder)
