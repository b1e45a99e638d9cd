"""Fine-tunes distilgpt2 on the paragraphs of a text file, with padding masked."""

import re

import numpy as np
from flax import nnx

from examples import checkpoints, plumbing
from examples.gpt2 import GPT2, Config, pretrained
from examples.plumbing import IGNORED
from examples.tokenizing import Bytes


def padded_paragraphs(text, encode, length):
    """One row of `length + 1` tokens per paragraph; a long paragraph takes several."""
    paragraphs = [encode(" ".join(each.split())) for each in re.split(r"\n\s*\n", text)]
    rows = [ids[i : i + length + 1] for ids in paragraphs for i in range(0, len(ids) - 1, length)]
    return np.int32([row + [IGNORED] * (length + 1 - len(row)) for row in rows])


def main(argv=None):
    parser = plumbing.parser_for("finetune_gpt2", __doc__, "distilbert/distilgpt2")
    args, text = plumbing.parse(parser, argv)
    if plumbing.holds_json(args.text, text):
        parser.error(
            f"{args.text} holds JSON. Give plain text, or for chats run examples.finetune_llama"
        )
    rngs = nnx.Rngs(args.seed)
    if args.tiny:
        model, encode = GPT2(Config(stock=args.stock), rngs), Bytes().encode
    else:
        checkpoint, encode = checkpoints.load(args.model), checkpoints.encoder(args.model)
        model = pretrained(checkpoint, args.stock, rngs)
    if args.length > model.config.n_positions:
        parser.error(f"--length must be at most {model.config.n_positions} for this model")
    rows = padded_paragraphs(text, encode, args.length)
    if not len(rows):
        parser.error(f"{args.text} holds no paragraph of two tokens or more")
    batches = np.random.default_rng(args.seed).choice(rows, (args.steps, args.batch))
    if args.compare:
        model.eval()
        loss = nnx.jit(GPT2.__call__)(model, batches[0])
        plumbing.compare_with_transformers(
            args.model, np.maximum(batches[0, :, :-1], 0), batches[0, :, 1:], loss
        )
        model.train()
    return plumbing.train(model, lambda model, _, tokens: (model(tokens), {}), batches, 5e-5)


if __name__ == "__main__":
    main()
