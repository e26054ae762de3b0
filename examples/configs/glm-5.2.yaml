# GLM-5.2: 78 layers of width 6144, and a vocabulary of 154,880. Six states take 72 KiB a token.
# For 8 nodes of 8 GPUs.
model: zai-org/GLM-5.2
data: data/conversations.jsonl
out: caches/glm-5.2
layers: [1, 20, 38, 56, 75]
dtype: bf16
max-length: 4096
fsdp: 64
ep: 64
# Loading 744 billion weights from shared storage can make ranks wait long for each other.
stall-timeout: 3600
