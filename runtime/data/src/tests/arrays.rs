//! IDX, CIFAR-10 and NumPy.

use super::*;

fn idx(dims: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = dims.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, dims.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

fn npy(descr: &str, fortran: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), values]
        .concat()
}

fn npz(arrays: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, bytes) in arrays {
        archive
            .start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default())
            .unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn the_sample_has_every_class_equally() {
    let Data { train, validation } = Data::sample().unwrap();
    assert_eq!((train.len(), validation.unwrap().len()), (6000, 1000));
    assert_eq!((train.sample_shape(), train.class_count().unwrap()), (vec![1, 28, 28], 10));
    assert!(
        (0..10).all(|class| labels(&train, &[]).iter().filter(|&&l| l == class).count() == 600)
    );
}

#[test]
fn an_idx_folder_gives_both_parts_however_it_was_unpacked() {
    let (images, names) = (idx(&[2, 1, 2], &[1, 2, 3, 4]), idx(&[2], &[1, 0]));
    let files = [
        ("MNIST/raw/train-images.idx3-ubyte", images.clone()),
        ("MNIST/raw/train-images-idx3-ubyte.gz", gzip(&images)),
        ("MNIST/raw/TRAIN-LABELS-IDX1-UBYTE.GZ", gzip(&names)),
        ("MNIST/raw/t10k-images-idx3-ubyte.gz", idx(&[1, 1, 2], &[5, 6])),
        ("MNIST/raw/t10k-labels-idx1-ubyte", idx(&[1], &[2])),
        ("MNIST/raw/._train-images-idx3-ubyte", vec![0, 5, 22, 7]),
        ("MNIST/.DS_Store", vec![0; 9]),
    ];
    let data = open("", &files).unwrap();
    assert_eq!(
        (data.train.samples().unwrap().bytes(), labels(&data.train, &[])),
        (&[1, 2, 3, 4][..], vec![1, 0])
    );
    assert_eq!(
        (data.class_count().unwrap(), data.validation.unwrap().samples().unwrap().bytes()),
        (3, &[5, 6][..])
    );
}

#[test]
fn cifar_batches_are_joined_in_order_and_named() {
    let record = |label: u8| [vec![label], vec![label + 100; 3072]].concat();
    let names: String = (0..10).map(|class| format!("class {class}\r\n")).collect();
    let files = [
        ("data_batch_2.bin", record(2)),
        ("data_batch_1.bin", [record(0), record(1)].concat()),
        ("test_batch.bin", record(9)),
        ("batches.meta.txt", format!("\u{feff}{names}\r\n").into_bytes()),
    ];
    let Data { train, validation } = open("", &files).unwrap();
    assert_eq!((labels(&train, &[]), labels(&validation.unwrap(), &[])), (vec![0, 1, 2], vec![9]));
    assert_eq!(
        (train.samples().unwrap().bytes()[2 * 3072], train.classes()[0].as_str()),
        (102, "class 0")
    );
}

#[test]
fn npz_arrays_read_alike_in_any_order_width_and_label_form() {
    let wide: Vec<u8> = (1..=6i16).flat_map(i16::to_be_bytes).collect();
    let samples = [
        npy("|u1", "False", "(2, 1, 3)", &[1, 2, 3, 4, 5, 6]),
        npy("|u1", "True", "(2L, 1L, 3L)", &[1, 4, 2, 5, 3, 6]),
        npy(">i2", "False", "(2, 1, 3)", &wide),
    ];
    let targets = [
        npy("<i4", "False", "(2,)", &[1, 0, 0, 0, 0, 0, 0, 0]),
        npy("<f4", "False", "(2, 1)", &[1f32.to_le_bytes(), [0; 4]].concat()),
        npy("|b1", "False", "(2, 2)", &[0, 1, 1, 0]),
        npy("<U1", "False", "(2,)", &[b'b', 0, 0, 0, b'a', 0, 0, 0]),
    ];
    for (x, y) in samples.iter().flat_map(|x| targets.iter().map(move |y| (x, y))) {
        let train = open("d", &[("d", npz(&[("X_train", x.clone()), ("y_train", y.clone())]))])
            .unwrap()
            .train;
        assert_eq!(
            (train.samples().unwrap().bytes(), labels(&train, &[])),
            (&[1, 2, 3, 4, 5, 6][..], vec![1, 0])
        );
    }
}

#[test]
fn words_are_matched_by_name_when_the_validation_part_lacks_a_class() {
    let part = |words: &[u8]| {
        let shape = format!("({},)", words.len());
        (npy("|u1", "False", &shape, words), npy("|S1", "False", &shape, words))
    };
    let ((x, y), (x_test, y_test)) = (part(b"cab"), part(b"cb"));
    let data =
        open("d", &[("d", npz(&[("x", x), ("y", y), ("x_test", x_test), ("y_test", y_test)]))])
            .unwrap();
    assert_eq!(labels(&data.validation.unwrap(), data.train.classes()), [2, 1]);
}

/// An array of `count` samples or labels.
fn bytes(count: usize) -> Vec<u8> {
    npy("|u1", "False", &format!("({count},)"), &vec![0; count])
}

fn sizes(data: Data) -> [usize; 2] {
    assert!(data.train.has_targets());
    [data.train.len(), data.validation.unwrap().len()]
}

#[test]
fn the_parts_of_an_npz_are_found_under_their_usual_names() {
    for [x, y, held_x, held_y] in [
        ["x", "labels", "x_valid", "y_valid"],
        ["train_images", "train_labels", "test_images", "test_labels"],
        ["trainX", "trainY", "valX", "valY"],
    ] {
        let file = npz(&[(held_y, bytes(2)), (held_x, bytes(2)), (y, bytes(3)), (x, bytes(3))]);
        assert_eq!(sizes(open("d", &[("d", file)]).unwrap()), [3, 2]);
    }
}

#[test]
fn a_folders_parts_are_told_apart_by_whole_words() {
    let part = |count| npz(&[("x", bytes(count)), ("y", bytes(count))]);
    let files = [("latest-interval.npz", part(3)), ("my_test.npz", part(2)), ("val.npz", part(1))];
    assert_eq!(sizes(open("", &files).unwrap()), [3, 2]);
}

#[test]
fn rows_of_small_integers_are_pixels_only_to_a_network_of_images_and_booleans_never() {
    let rows = Dataset::unlabelled(Tensor::new(&[1, 4], vec![0i64, 9, 99, 255]).unwrap()).unwrap();
    assert_eq!(rows.shaped_as(&[1, 2, 2]).unwrap().samples().unwrap().bytes(), [0, 9, 99, 255]);
    assert_eq!(rows.shaped_as(&[4]).unwrap().samples().unwrap().dtype(), DType::F32);
    let mask = open("m", &[("m", npy("|b1", "False", "(1, 1, 2)", &[0, 1]))]).unwrap().train;
    assert_eq!(mask.samples().unwrap().values::<f32>().unwrap(), [0.0, 1.0]);
}

#[test]
fn identifiers_are_not_taken_for_classes() {
    let numbers = Tensor::new(&[2], vec![1i64, 20_240_001]).unwrap();
    let error = Dataset::new(numbers.clone(), numbers).unwrap().class_count().unwrap_err();
    assert!(error.to_string().contains("sample 1 has the label 20240001"), "{error}");
}

#[test]
fn channels_last_images_are_turned_for_the_network() {
    let pixels =
        Tensor::from_fn(DType::U8, &[1, 5, 6, 3], |i| (i % 3 * 100 + i / 3) as f64).unwrap();
    let alone = Dataset::unlabelled(pixels.clone().reshape(&[5, 6, 3]).unwrap()).unwrap();
    let dataset = Dataset::unlabelled(pixels).unwrap();
    let expected =
        Tensor::from_fn(DType::U8, &[1, 3, 5, 6], |i| (i / 30 * 100 + i % 30) as f64).unwrap();
    assert_eq!(dataset.shaped_as(&dataset.sample_shape()).unwrap().samples().unwrap(), expected);
    assert_eq!(alone.shaped_as(&[3, 5, 6]).unwrap().samples().unwrap(), expected);
    assert!(dataset.shaped_as(&[3, 6, 5]).unwrap_err().to_string().contains("takes [3, 6, 5]"));
}

#[test]
fn each_bad_file_is_refused_by_its_cause() {
    let (images, x) = (idx(&[2, 1, 2], &[1, 2, 3, 4]), npy("|u1", "False", "(2,)", &[1, 2]));
    let nan = npy("<f4", "False", "(2,)", &[[0; 4], f32::NAN.to_le_bytes()].concat());
    let archive = npz(&[("x", x.clone())]);
    let mut flipped = gzip(&images);
    *flipped.iter_mut().nth_back(5).unwrap() ^= 1;
    for (name, bytes, cause) in [
        ("a", images[..images.len() - 1].to_vec(), "cut short"),
        ("a", gzip(&images)[..25].to_vec(), "cut short"),
        ("a", flipped, "checksum"),
        ("a", idx(&[1 << 31, 1 << 31, 9], &[]), "too large"),
        ("a", idx(&[1 << 31, 1 << 15], &[]), "of memory"),
        ("a", idx(&[0, 2], &[]), "no samples"),
        ("a", vec![0xFE; 9], "format is unknown"),
        ("cifar-10-binary.tar.gz", gzip(b"cifar-10-batches-bin/"), "Unpack it"),
        ("test_batch.bin", vec![0; 4000], "cut short in record 1"),
        ("test_batch.bin", vec![10; 3073], "label 10"),
        ("a", archive[..archive.len() - 9].to_vec(), "cut short or corrupt"),
        ("a", npz(&[("arr_0", x.clone())]), "arr_0"),
        ("a", npz(&[("x", x), ("y", npy("|u1", "False", "(1,)", &[0]))]), "2 samples but 1 labels"),
        ("a", nan, "sample 1 holds NaN"),
        ("a", npy("|O", "False", "(1,)", &[]), "pickled"),
        ("a", npy("|u1", "False", &"(".repeat(5000), &[]), "corrupt"),
    ] {
        let error = open(name, &[(name, bytes)]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_split_is_a_partition_that_does_not_follow_the_order() {
    let numbers = Tensor::from_fn(DType::F32, &[100], |i| i as f64).unwrap();
    let Data { train, validation } =
        Data::from(Dataset::new(numbers.clone(), numbers).unwrap()).split(0.2).unwrap();
    let (held, mut all) = (labels(&validation.unwrap(), &[]), labels(&train, &[]));
    assert!(held.len() == 20 && held[0] < 50 && held[19] >= 50);
    all.extend(held);
    all.sort();
    assert_eq!(all, (0..100).collect::<Vec<_>>());
}

#[test]
fn augmentation_gives_every_shift_and_mirror_of_the_normalised_image_and_no_other() {
    let image = Tensor::from_fn(DType::U8, &[1, 2, 3, 4], |i| i as f64 * 10.0 + 1.0).unwrap();
    let normalization = Normalization::new(&[0.5, 0.1], &[0.25, 2.0]);
    let expected = |down: usize, right: usize, mirror: bool| {
        let pixel = |i: usize| {
            let (c, y, x) =
                (i / 12, i / 4 % 3 + down, if mirror { 3 - i % 4 } else { i % 4 } + right);
            let inside = (1..4).contains(&y) && (1..5).contains(&x);
            let value = || image.bytes()[c * 12 + (y - 1) * 4 + x - 1] as f32 / 255.0;
            if inside { (value() - [0.5, 0.1][c]) / [0.25, 2.0][c] } else { 0.0 }
        };
        (0..24).map(pixel).collect::<Vec<_>>()
    };
    let views: Vec<_> = (0..18).map(|i| expected(i % 3, i / 3 % 3, i >= 9)).collect();
    let augmentation = Augmentation { crop_padding: 1, mirror: true, ..Default::default() };
    let loader = Loader::new(
        Dataset::unlabelled(image.clone()).unwrap(),
        augmentation,
        Some(&normalization),
    )
    .unwrap();
    let seen = (0..300).map(|epoch| {
        let mut out = [f32::NAN; 24];
        loader.sample(epoch, 0, &mut out).unwrap();
        views
            .iter()
            .position(|view| view.iter().zip(out).all(|(a, b)| (a - b).abs() < 1e-5))
            .unwrap()
    });
    assert_eq!(seen.collect::<std::collections::BTreeSet<_>>().len(), 18);
}
