"""Make the batches of Keras's ImageDataGenerator sooner, with the same draws and the same bits."""
