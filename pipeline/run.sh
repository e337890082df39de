#!/usr/bin/env bash
# From raw text to a scored chat model. Run again, it goes on where it stopped. docs/pipeline.md walks through it.
#   TEXT=my_text/ CHATS=my_chats.jsonl QUESTIONS=my_test.jsonl OUT=runs/mine bash pipeline/run.sh
set -euo pipefail
PYTHON=${PYTHON:-python}
OUT=${OUT:-runs/pipeline}
TEXT=${TEXT:-@stdlib}
CHATS=${CHATS:-$OUT/data/train.jsonl}        # rows with a prompt and an answer, or in any layout of docs/data.md
QUESTIONS=${QUESTIONS:-$OUT/data/test.jsonl} # other such rows, which nothing trains on

score() { # the share of answers that are exactly right
  $PYTHON evaluate.py "$1" --data "$QUESTIONS" --task answer --chat --max_new_tokens 32 --batch_size 50
}

echo "== 1. Questions, and a tokenizer with the markers of a chat"
[ -e "$QUESTIONS" ] || $PYTHON pipeline/questions.py "$OUT/data"
[ -e "$OUT/tokenizer/tokenizer.model" ] ||
  $PYTHON tokenizer.py train "$TEXT" --vocab_size 1024 --special_tokens '<|im_start|>' '<|im_end|>' --out "$OUT/tokenizer"

echo "== 2. Pretrain on the text"
$PYTHON train.py --data.train "$TEXT" --data.tokenizer "$OUT/tokenizer" --train.out_dir "$OUT/base" \
  --model.dim 96 --model.n_layers 3 --model.n_heads 3 --model.max_seq_len 512 --data.seq_len 128 \
  --train.dtype fp32 --train.steps 800 --train.batch_size 12 --train.log_every 100 --train.sample_prompt "def " --train.sample_tokens 60

echo "== 3. Score it"
score "$OUT/base"

echo "== 4. Fine-tune on the chats. The default rate is meant to spare a large model's knowledge, and this one has little"
$PYTHON train.py --model.init "$OUT/base" --data.train "$CHATS" --train.out_dir "$OUT/chat" \
  --prompt_field prompt --response_field answer --optim.name muon --optim.lr 4e-3 \
  --train.dtype fp32 --train.steps 1000 --train.batch_size 32 --train.log_every 100 --train.sample_tokens 0

echo "== 5. Score it again"
score "$OUT/chat"

echo "== 6. Talk to it"
for question in "What is this function called?" "What is its last argument?"; do
  echo "> def paint_fence(brush, colour, coats): $question"
  $PYTHON generate.py "$OUT/chat" --chat --temperature 0 --prompt "def paint_fence(brush, colour, coats): $question"
done
