"""List the ops whose results are known to follow from their operands alone.

TensorFlow's own flag does not tell: FractionalMaxPool and ExtractGlimpse lack it, and draw random numbers.
"""

from tfspeed.compiler.ir import families

PURE_OPS = families.DATA_OPERANDS.keys() | families.STRING_UNARY | families.COPIES | families.IMAGE_FILTERS
PURE_OPS |= families.names(
    # Files' contents and records
    "DecodeAndCropJpeg DecodeBmp DecodeGif DecodeImage DecodeJpeg DecodeJxl DecodePng DecodeWebP DecodeWav "
    "ExtractJpegShape EncodeJpeg EncodeJpegVariableQuality EncodePng EncodeWav DecodeCSV DecodeJSONExample "
    "DecodePaddedRaw DecodeRaw DecodeProtoV2 EncodeProto ParseExample ParseExampleV2 ParseSequenceExample "
    "ParseSequenceExampleV2 ParseSingleExample ParseSingleSequenceExample ParseTensor SerializeTensor "
    "CompressElement UncompressElement "
    # Text
    "EditDistance Fingerprint ReduceJoin StringFormat StringNGrams StringSplit StringSplitV2 Substr "
    "UnicodeDecode UnicodeDecodeWithOffsets UnicodeEncode UnsortedSegmentJoin "
    # Arrays
    "BatchToSpace Bincount BroadcastArgs ConcatOffset ConjugateTranspose DenseBincount Diag DiagPart "
    "DynamicPartition DynamicStitch HistogramFixedWidth InTopKV2 InvertPermutation LinSpace ListDiff "
    "LowerBound UpperBound MatrixSetDiagV3 NthElement ParallelDynamicStitch Range ReverseSequence ScatterNd "
    "SpaceToBatch TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub "
    "TensorStridedSliceUpdate ToBool Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 UnravelIndex Where "
    "SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum UnsortedSegmentMax UnsortedSegmentMin "
    "UnsortedSegmentProd UnsortedSegmentSum "
    # Mathematics
    "BatchMatMul BesselI0 BesselI0e BesselI1 BesselI1e Betainc Cholesky Cross CumulativeLogsumexp L2Loss "
    "LogMatrixDeterminant Lu MatrixDeterminant MatrixInverse MatrixSolve MatrixSolveLs MatrixSquareRoot "
    "MatrixTriangularSolve Qr SelfAdjointEigV2 Svd FFT2D FFT3D IFFT2D IFFT3D RFFT2D RFFT3D IRFFT2D IRFFT3D "
    "AudioSpectrogram Mfcc "
    # Layers, boxes, and the kernels that Grappler fuses them into
    "AvgPool AvgPool3D Conv Conv2D Conv2DBackpropInput Conv3D DepthwiseConv2dNative Dilation2D "
    "FusedBatchNormV3 LRN MaxPool MaxPool3D MaxPoolV2 MaxPoolWithArgmax Dequantize QuantizeV2 "
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars SoftmaxCrossEntropyWithLogits "
    "SparseSoftmaxCrossEntropyWithLogits CombinedNonMaxSuppression NonMaxSuppressionV3 NonMaxSuppressionV4 "
    "NonMaxSuppressionV5 DrawBoundingBoxes DrawBoundingBoxesV2 _FusedBatchNormEx _FusedConv2D _FusedConv3D "
    "_FusedDepthwiseConv2dNative _FusedMatMul _MklFusedBatchMatMulV2 _MklFusedInstanceNorm _MklFusedMish "
    "_MklLayerNorm _MklSwish "
    # Ragged and sparse tensors
    "RaggedBincount RaggedCross RaggedFillEmptyRows RaggedGather RaggedRange RaggedTensorFromVariant "
    "RaggedTensorToSparse RaggedTensorToVariant DenseToDenseSetOperation DenseToSparseSetOperation "
    "SparseToSparseSetOperation SetSize DeserializeManySparse DeserializeSparse SerializeManySparse "
    "SerializeSparse SparseAdd SparseBincount SparseConcat SparseCross SparseCrossHashed SparseCrossV2 "
    "SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul SparseFillEmptyRows SparseReduceMax "
    "SparseReduceSum SparseReduceSumSparse SparseReorder SparseReshape SparseSegmentMean SparseSegmentSqrtN "
    "SparseSegmentSum SparseSlice SparseSplit SparseTensorDenseAdd SparseTensorDenseMatMul "
    # Lists and optional values, as loops and branches use them
    "EmptyTensorList TensorListConcatV2 TensorListElementShape TensorListFromTensor TensorListGather "
    "TensorListGetItem TensorListLength TensorListPopBack TensorListPushBack TensorListReserve "
    "TensorListResize TensorListScatterIntoExistingList TensorListScatterV2 TensorListSetItem "
    "TensorListSplit TensorListStack OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone "
    "FakeParam MapDefun PlaceholderWithDefault "
    # Gradients, as of an adversarial example, and the later forms of some ops above
    "AvgPoolGrad BiasAddGrad BroadcastGradientArgs Conv2DBackpropFilter DepthwiseConv2dNativeBackpropInput "
    "EluGrad LeakyReluGrad MaxPoolGrad MirrorPadGrad ReciprocalGrad Relu6Grad ReluGrad ResizeBilinearGrad "
    "RsqrtGrad SigmoidGrad SoftplusGrad SqrtGrad StridedSliceGrad TanhGrad FFTND IFFTND RFFTND IRFFTND "
    "SegmentMaxV2 SegmentMinV2 SegmentProdV2 SegmentSumV2 SparseSegmentMeanWithNumSegments "
    "SparseSegmentSumWithNumSegments SparseSegmentSqrtNWithNumSegments SparseSoftmax "
    "NonMaxSuppressionWithOverlaps CompositeTensorVariantFromComponents CompositeTensorVariantToComponents "
    # Draws that follow from their operands
    "RandomIndexShuffle SobolSample StatelessMultinomial StatelessParameterizedTruncatedNormal "
    "StatelessRandomBinomial StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomGetAlg "
    "StatelessRandomGetKeyCounterAlg StatelessRandomPoisson StatelessSampleDistortedBoundingBox "
    "StatelessShuffle "
    # Datasets inside a function
    "DenseToSparseBatchDataset DirectedInterleaveDataset GroupByReducerDataset GroupByWindowDataset "
    "MapAndBatchDataset ParseExampleDatasetV2 UniqueDataset GetOptions "
)
