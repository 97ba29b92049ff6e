"""Answers a question with a model that is cut among all ranks, however many there are.

torchrun --nproc-per-node 5 examples/chat.py "Why is the sky blue?"
"""

import argparse
import os

import transformers

import anyshard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="How do I share 9 apples among 5 people?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=40, help="the longest answer")
    args = parser.parse_args()

    model = anyshard.models.load(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": args.question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    streamer = None
    if int(os.environ.get("RANK", 0)) == 0:
        pieces = (x.to_local() if hasattr(x, "to_local") else x for x in model.parameters())
        held = sum(piece.numel() for piece in pieces)
        print(f"Rank 0 holds {held:,} of {model.num_parameters():,} weights.\n> {args.question}")
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"do_sample": True, "max_new_tokens": args.tokens, "streamer": streamer}
    model.generate(**inputs.to(model.device), **options)


if __name__ == "__main__":
    main()
