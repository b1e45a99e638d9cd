"""Turns text and chats into tokens and back: by a model's own tokenizer, or as bytes."""

END_OF_TURN = "<|im_end|>"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Bytes:
    """The tokenizer of a tiny model."""

    end_of_text = None

    def prepare_for_chats(self):
        """It needs nothing."""

    def render(self, messages, opens_answer):
        turns = (f"<|im_start|>{m['role']}\n{m['content']}{END_OF_TURN}\n" for m in messages)
        return "".join(turns) + "<|im_start|>assistant\n" * opens_answer

    def encode(self, text):
        return list(text.encode())

    def with_spans(self, text):
        """The tokens of a rendered chat, and the characters that each stands for."""
        spans = [(i, i + 1) for i, character in enumerate(text) for _ in character.encode()]
        return self.encode(text), spans

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


class Pretrained:
    """The tokenizer of a hub name or a folder."""

    def __init__(self, model):
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model)

    @property
    def end_of_text(self):
        return self._tokenizer.eos_token_id

    def prepare_for_chats(self):
        """Gives a base model ChatML, and makes the token that ends an answer the stop token."""
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            if END_OF_TURN in tokenizer.get_added_vocab():
                tokenizer.eos_token = END_OF_TURN
            if tokenizer.eos_token is None:
                raise ValueError("the model's tokenizer has no token with which to end an answer")
            tokenizer.chat_template = _CHATML
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        last = self.with_spans(self.render(turns, False).rstrip())[0][-1]
        if last in tokenizer.added_tokens_decoder:
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(last)

    def render(self, messages, opens_answer):
        from jinja2 import TemplateError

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
