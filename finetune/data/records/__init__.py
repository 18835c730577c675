r"""This package turns one record of a user's file into tokens, and a mask that says which tokens are targets.

Follow one chat through the modules, under a ChatML template and a tokenizer that has a token for each of its words.

1. `record` holds the parsed value, with its place in the file.

       {"id": 7, "conversations": [{"from": "human", "value": "true"}, {"from": "gpt", "value": "yes"}]}

2. `encoding` takes each record through the steps below, in worker processes. First, `forms` decides whether the record
   is one conversation, a chosen and a rejected one, or already tokens. This record is one conversation.

3. `conversations` finds the field that holds the chat, by the names in `fields`. `turns` and `tools` bring the turns
   into one spelling. `accounting` then judges every field that is left. It would refuse an "image", and lets "id" pass.

       [{"role": "user", "content": "true"}, {"role": "assistant", "content": "yes"}]

4. `rendering` makes the text with the chat `template`. It renders the chat once more with the numbered marks of
   `pieces` around each message's text, to learn where that text lands and to check that the template drops none of it.

       <|im_start|>user\n[0]true[1]<|im_end|>\n<|im_start|>assistant\n[2]yes[3]<|im_end|>\n

5. `replies` finds the characters that the model must write: all that follows the generation prompt, up to and including
   the token that ends the turn. Here they are `yes<|im_end|>`.

6. `tokens` tokenizes the whole text. Each token that overlaps a reply is a target. The result is an `Example`.

       tokens  <|im_start|> user \n true <|im_end|> \n <|im_start|> assistant \n yes <|im_end|> \n
       mask    0            0    0  0    0          0  0            0         0  1   1          0

7. `keeping` adds the fields that become columns, such as a reward, and `encoding` applies the limit on length.

Two modules lie off this path. `tokenized` reads a record that already is tokens, in place of steps 3 to 6. `prompts`
gives the tokens that come before an answer, for sampling. Any step may raise `BadRecord` to refuse the record.
"""
