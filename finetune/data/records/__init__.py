"""A record -> tokens and their mask, in three stages.

`conversations`   the record's form -> one `Conversation`, with `turns` and `tools`; `accounting` for all else in it
`rendering`       the chat `template` shows all of that, as `pieces` checks; `replies` finds what the model writes
`tokens`          the text -> ids and targets. `tokenized` reads records that already are; `encoding` runs it all

`forms` tells those from a pair of conversations, and `keeping` takes the fields that become columns.
"""
