#!/usr/bin/env bash
# From raw text to a scored chat model. Run again, it goes on where it stopped. docs/pipeline.md walks through it.
#   TEXT=my_text/ CHATS=my_chats.jsonl QUESTIONS=my_test.jsonl OUT=runs/mine bash pipeline/run.sh
set -euo pipefail
PYTHON=${PYTHON:-python}
OUT=${OUT:-runs/pipeline}
TEXT=${TEXT:-@stdlib}
CHATS=${CHATS:-}         # conversations, or prompts with their answers, in any layout of docs/data.md
QUESTIONS=${QUESTIONS:-} # other such rows, which nothing trains on
FIELDS=${FIELDS:-}       # for columns of other names: "--prompt_field q --response_field a"

score() { # the share of answers that are exactly right
  $PYTHON evaluate.py "$1" --data "$QUESTIONS" $FIELDS --task answer --chat --batch_size 50
}

echo "== 1. Questions, and a tokenizer with the markers of a chat"
if [ -z "$CHATS$QUESTIONS" ]; then
  CHATS=$OUT/data/train.jsonl
  QUESTIONS=$OUT/data/test.jsonl
  [ -e "$OUT/data/test_pairs.jsonl" ] || $PYTHON pipeline/questions.py "$OUT/data"
elif [ -z "$CHATS" ] || [ -z "$QUESTIONS" ]; then
  echo "error: set both CHATS, to train on, and QUESTIONS, other rows of the same kind to score on" >&2
  exit 2
fi
[ -e "$OUT/tokenizer/tokenizer.model" ] ||
  $PYTHON tokenizer.py train "$TEXT" --vocab_size 1024 --special_tokens '<|im_start|>' '<|im_end|>' --out "$OUT/tokenizer"
SIZES=$($PYTHON pipeline/check.py "$CHATS" "$QUESTIONS" "$OUT/tokenizer" "$OUT/asked.jsonl" $FIELDS)
read -r CONTEXT BATCH_SIZE <<<"$SIZES"

echo "== 2. Pretrain on the text"
$PYTHON train.py --data.train "$TEXT" --data.tokenizer "$OUT/tokenizer" --train.out_dir "$OUT/base" \
  --model.dim 96 --model.n_layers 3 --model.n_heads 3 --model.max_seq_len "$CONTEXT" --data.seq_len 128 \
  --train.dtype fp32 --train.steps 800 --train.batch_size 12 --train.log_every 100 --train.sample_tokens 60

echo "== 3. Score it"
score "$OUT/base"

echo "== 4. Fine-tune on the chats"
$PYTHON train.py --model.init "$OUT/base" --data.train "$CHATS" $FIELDS --train.out_dir "$OUT/chat" \
  --train.dtype fp32 --train.steps 1000 --train.batch_size "$BATCH_SIZE" --train.log_every 100 --train.sample_tokens 0

echo "== 5. Score it again"
score "$OUT/chat"

echo "== 6. Ask it the first two questions"
$PYTHON generate.py "$OUT/chat" --chat --prompts "$OUT/asked.jsonl" --temperature 0 --max_new_tokens "$CONTEXT"
