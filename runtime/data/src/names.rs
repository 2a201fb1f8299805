//! What the name of a file or of an array says about its place in a data set.

use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

/// A part of a data set.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Train,
    Test,
    Validation,
}

impl Part {
    /// The parts that can be validated on, in order of preference.
    pub const HELD_OUT: [Self; 2] = [Self::Test, Self::Validation];

    /// The part that a word stands for.
    pub fn called(word: &str) -> Option<Self> {
        match word.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches("set") {
            "train" | "training" => Some(Self::Train),
            "test" | "testing" | "t10k" => Some(Self::Test),
            "val" | "valid" | "validation" => Some(Self::Validation),
            _ => None,
        }
    }

    /// The part that a name mentions last, or else the training part.
    pub fn of(name: &str) -> Self {
        Self::mentioned(name).unwrap_or(Self::Train)
    }

    /// The part that the name of a file or folder mentions last.
    pub fn named_by(path: &Path) -> Option<Self> {
        Self::mentioned(&path.file_name()?.to_string_lossy())
    }

    fn mentioned(name: &str) -> Option<Self> {
        words(name).iter().rev().find_map(|word| Self::called(word))
    }
}

/// The words of a name in lower case, however they are joined: `x_test`, `X-Test` or `xTest`.
pub fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    for letter in name.chars() {
        if previous.is_lowercase() && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.extend(letter.to_lowercase());
        previous = letter;
    }
    spaced.split(|c: char| !c.is_alphanumeric()).filter(|w| !w.is_empty()).map(Into::into).collect()
}

/// A file's name in lower case.
pub fn lowercase(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The other ways to write a path's accents. A list from macOS has them apart from their letters,
/// and the files that it names may not.
pub fn respellings(path: &Path) -> impl Iterator<Item = PathBuf> {
    let text = path.to_str().filter(|text| !text.is_ascii());
    let forms = text.map(|text| [text.nfc().collect::<String>(), text.nfd().collect()]);
    forms.into_iter().flatten().map(PathBuf::from).filter(move |other| other != path)
}

/// What follows the last dot in a file's name, in lower case.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Whether a file's name says that it is an image. Which kind it is, only its content says.
pub fn is_image(path: &Path) -> bool {
    const EXTENSIONS: [&str; 17] = [
        "jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm",
        "pbm", "pnm", "heic", "heif", "avif",
    ];
    EXTENSIONS.contains(&&*extension(path))
}
