model: facebook/dinov2-small
data: {train: shapes}
train: {epochs: 2}
