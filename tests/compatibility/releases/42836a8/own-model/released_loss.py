def loss(out, y):
    return -out.log_softmax(1).gather(1, y[:, None]).mean()
